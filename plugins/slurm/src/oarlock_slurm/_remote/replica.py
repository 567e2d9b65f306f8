"""One replica of one attempt, run by Oarlock's supervisor."""

import contextlib
import os
import shutil
import signal
import sys
import time
from typing import Any

from . import node, records
from .outputs import working_dir
from .reading import kept_files
from .step import shared_folders

# In a function, so that sourced scripts do not get the command as their arguments.
# The job's start-up code is for its own Pythons, and not for conda's or pip's.
_SETUP = """\
eval "oarlock_setup() { :
$OARLOCK_SETUP
}" || exit
case $OARLOCK_SETUP in *module*|*"ml "*)
  command -v module >/dev/null || for f in /etc/profile.d/*.sh; do . "$f"; done >/dev/null 2>&1
esac
if [ "${OARLOCK_STARTUP_DIR-}" ]; then
  PYTHONPATH=${PYTHONPATH#"$OARLOCK_STARTUP_DIR"}; PYTHONPATH=${PYTHONPATH#:}
  [ "$PYTHONPATH" ] || unset PYTHONPATH
fi
set -e
oarlock_setup
set +ea
oarlock_folder=${OARLOCK_SETUP_DONE%/*}
unset OARLOCK_SETUP OARLOCK_SETUP_DONE
[ -z "${OARLOCK_STARTUP_DIR-}" ] || case :${PYTHONPATH-}: in *:"$OARLOCK_STARTUP_DIR":*) ;;
  *) export PYTHONPATH="$OARLOCK_STARTUP_DIR${PYTHONPATH:+:$PYTHONPATH}"
esac
(
  umask 077; to=$oarlock_folder/environ
  command -p cat /proc/self/environ >"$to.new" && command -p mv -f "$to.new" "$to" ||
    command -p rm -f "$to"
) 2>/dev/null
: >"$oarlock_folder/set-up"
command -v "$1" >/dev/null || { echo "oarlock: cannot run $1: not found after setup"; exit 127; }
exec "$@"
"""


class Replica:
    def __init__(self, plan: "dict[str, Any]", name: str, values: "dict[str, str]") -> None:
        self.name = name
        self.pid = 0
        self._plan, self._own, self._values = plan, plan["replicas"][name], values
        self._folder = f"{plan['folder']}/attempt-{values['attempt']}/{name}"
        self._awaited = list(self._own["wait_for"])
        self._news: list[dict[str, Any]] = []
        self._told_of = ""
        self._stopped_as: dict[str, Any] = {}
        self._memory_kills = node.memory_kills()
        self._warning_due = False
        self.waiting = True
        for port in filter(node.is_taken, self._own["ports"]):
            self._end(status="terminated", taken=port)

    @property
    def pause(self) -> "float | None":
        """How soon `advance` has more to do, even if nothing happens."""
        if self.pid and self._own["supervisor"]["stdin"]:
            return 0.05
        return 0.1 if self.waiting or (self.pid and self._warning_due) else None

    def advance(self) -> "list[dict[str, Any]]":
        """Start it if its peers are ready. Returns what has happened since the last call."""
        while self.waiting and self._awaited:
            peer, _, port = self._awaited[0]
            if not node.accepts(self._values[peer], port):
                reason = f"waiting for port {port} of {peer}"
                self._news += [{"reason": reason}] if reason != self._told_of else []
                self._told_of = reason
                break
            self._awaited.pop(0)
        if self.waiting and not self._awaited:
            try:
                self._start()
            except (OSError, ValueError) as error:
                self._end(status="failed", reason=f"could not start: {error}"[:400])
        self._pass_on_warning()
        if self.pid and self._own["supervisor"]["stdin"]:
            self._sizes()  # that makes NFS send the echo of what was typed
        news, self._news = self._news, []
        return news

    def _start(self) -> None:
        plan, own = self._plan, self._own["supervisor"]
        if plan["batch"]:
            env = {**os.environ, "OARLOCK_SLURM_JOB_ID": os.environ["SLURM_JOB_ID"]}
        else:
            env = node.environment(self._own["gpus"], plan["task_gpus"])
        cwd = working_dir(plan)
        apptainer = self._container(cwd)
        command = [*apptainer, *own["command"]]
        if plan["setup"]:
            # Some builds of bash read ~/.bashrc whenever they see ssh's variables.
            shell = ["bash", "--norc"] if shutil.which("bash") else ["/bin/sh"]
            command = [*shell, "-c", _SETUP, "setup", *command]
            env.update(OARLOCK_SETUP=plan["setup"], OARLOCK_SETUP_DONE=f"{self._folder}/set-up")
        os.makedirs(self._folder, exist_ok=True)
        files = [f"{self._folder}/plan.json", f"{self._folder}/values.json"]
        place = {
            "node": os.getenv("SLURMD_NODENAME", os.uname()[1]),
            "gpus": node.gpu_count() if plan["task_gpus"] else 0,
            "setup": bool(plan["setup"]),
            "apptainer": apptainer,
            "contained": bool(apptainer) or plan["container"] == "pyxis",
        }
        filled = {"command": command, "cwd": cwd, "place": place}
        filled["sitecustomize"] = plan["sitecustomizes"][own["sitecustomize"]]
        records.write(files[0], {**own, **filled})
        records.write(files[1], self._values)
        self.pid = os.fork()
        if not self.pid:
            try:
                node.quit_with_parent()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(2, 1)
                supervisor = f"{plan['folder']}/supervisor.zip"
                os.execve(sys.executable, [sys.executable, "-IS", supervisor, *files], env)
            finally:
                os._exit(126)
        self.waiting = False
        self._news.append({"status": "running", "started": time.time(), "reason": ""})

    def _container(self, cwd: str) -> "list[str]":
        tool, image = self._plan["container"], self._own["image"]
        if not image or tool in (None, "pyxis"):
            return []
        if not ("://" in image or image.endswith(".sif") or image.startswith(("/", "."))):
            image = f"docker://{image}"
        binds = [word for path in shared_folders(self._plan) for word in ("--bind", path)]
        gpus = ["--rocm" if os.path.exists("/dev/kfd") else "--nv"] if self._own["gpus"] else []
        return [tool, "exec", *gpus, *binds, "--pwd", cwd, image]

    def warn(self) -> None:
        self._warning_due = bool(self._plan["warn_signal"])
        self._pass_on_warning()

    def _pass_on_warning(self) -> None:
        """Its supervisor would drop one that came before the command had started."""
        if self._warning_due and self.pid and os.path.exists(f"{self._folder}/process"):
            self._warning_due = not self._request(b"N")

    def _request(self, request: bytes) -> bool:
        """False if its supervisor is not listening."""
        with contextlib.suppress(OSError):
            control = os.open(f"{self._folder}/control", os.O_WRONLY | os.O_NONBLOCK)
            with open(control, "wb", buffering=0) as fifo:
                return bool(fifo.write(request))
        return False

    def stop(self, *, force: bool = False, timeout: bool = False, warn_first: bool = False) -> None:
        first = not self._stopped_as
        if first:
            timed_out = {"status": "failed", "reason": "at the job's timeout"}
            self._stopped_as = timed_out if timeout else {"status": "terminated"}
        if self.waiting:
            self._end(**self._stopped_as)
        elif self.pid and (force or (first and not (warn_first and self._request(b"P")))):
            os.kill(self.pid, signal.SIGQUIT if force else signal.SIGTERM)

    def exited(self, status: int) -> None:
        self.pid, code = 0, os.WEXITSTATUS(status) if os.WIFEXITED(status) else None
        if self._stopped_as:
            self._end(code=None if code == 125 else code, **self._stopped_as)
        elif code != 0 and node.memory_kills() > self._memory_kills:
            self._end(status="failed", code=code, reason="out of memory")
        elif code is None:
            self._end(status="failed", disrupted=True, reason="was lost: its supervisor was killed")
        elif self._plan["setup"] and not os.path.exists(f"{self._folder}/set-up"):
            self._end(status="failed", code=code, reason="in its setup")
        else:
            self._end(status="failed" if code else "succeeded", code=code)

    def _end(self, **how: object) -> None:
        self.waiting = False
        for name in ("values.json", "environ", "environ.new"):  # they hold secrets
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/{name}")
        blank = {"code": None, "reason": "", "disrupted": False}
        self._news.append({**blank, "finished": time.time(), "files": self._sizes(), **how})

    def _sizes(self) -> "dict[str, int]":
        sizes = {}
        with contextlib.suppress(OSError):
            for name in kept_files(self._folder):
                sizes[name] = os.stat(f"{self._folder}/{name}").st_size
        return sizes
