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
_SETUP = """\
oarlock_setup() { eval "$OARLOCK_SETUP"; }
case $OARLOCK_SETUP in *module*|*"ml "*)
  command -v module >/dev/null || for f in /etc/profile.d/*.sh; do . "$f"; done >/dev/null 2>&1
esac
set -e
oarlock_setup
set +e
: >"$OARLOCK_SETUP_DONE"
unset OARLOCK_SETUP OARLOCK_SETUP_DONE
[ -z "${OARLOCK_STARTUP_DIR-}" ] || case :${PYTHONPATH-}: in *:"$OARLOCK_STARTUP_DIR":*) ;;
  *) export PYTHONPATH="$OARLOCK_STARTUP_DIR${PYTHONPATH:+:$PYTHONPATH}"
esac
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
        self.waiting = True
        for port in filter(node.is_taken, self._own["ports"]):
            self._end(status="terminated", taken=port)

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
        news, self._news = self._news, []
        return news

    def _start(self) -> None:
        plan, own = self._plan, self._own["supervisor"]
        env = node.environment(self._own["gpus"], plan["task_gpus"])
        cwd = working_dir(plan)
        command = [*self._container(cwd), *own["command"]]
        if plan["setup"]:
            # Some builds of bash read ~/.bashrc whenever they see ssh's variables.
            shell = ["bash", "--norc"] if shutil.which("bash") else ["/bin/sh"]
            command = [*shell, "-c", _SETUP, "setup", *command]
            env.update(OARLOCK_SETUP=plan["setup"], OARLOCK_SETUP_DONE=f"{self._folder}/set-up")
        os.makedirs(self._folder, exist_ok=True)
        files = [f"{self._folder}/plan.json", f"{self._folder}/values.json"]
        records.write(files[0], {**own, "command": command, "cwd": cwd})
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

    def stop(self, *, force: bool = False, timeout: bool = False) -> None:
        first = not self._stopped_as
        if first:
            timed_out = {"status": "failed", "reason": "at the job's timeout"}
            self._stopped_as = timed_out if timeout else {"status": "terminated"}
        if self.waiting:
            self._end(**self._stopped_as)
        elif self.pid and (first or force):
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
        self.waiting, sizes = False, {}
        with contextlib.suppress(OSError):
            os.unlink(f"{self._folder}/values.json")  # it has the secret
        with contextlib.suppress(OSError):
            for name in kept_files(self._folder):
                sizes[name] = os.stat(f"{self._folder}/{name}").st_size
        blank = {"code": None, "reason": "", "disrupted": False}
        self._news.append({**blank, "finished": time.time(), "files": sizes, **how})
