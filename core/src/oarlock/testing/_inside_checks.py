"""The runtime suite's checks of the ways into a running replica, and of what it used."""

import contextlib
from dataclasses import replace
from typing import Any

from oarlock._contracts.pod_process import PodProcess
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.errors import OarlockError, UnavailableError
from oarlock._model.spec import STDIN
from oarlock.testing._output_checks import OutputChecks
from oarlock.testing._suite import eventually, require

_BYTES = bytes(range(256)) * 512
# The signal would kill the outer shell, and end the `wait` of the one in the middle.
_AROUND = """\
/bin/sh -c 'trap "echo trapped" USR1; /bin/sh -c "$0" & wait' "$0"; echo "the shell lived"
"""
_WARNED = """\
trap 'echo warned; exit' USR1; trap 'echo terminated; exit' TERM
echo ready; while :; do sleep 0.1; done 2>/dev/null
"""
# It holds 64 MiB for a while, and keeps a core busy.
_HUNGRY = """\
text=x; while [ ${#text} -lt 67108864 ]; do text=$text$text; done
end=$(($(date +%s) + 4)); while [ "$(date +%s)" -lt $end ]; do
  n=0; while [ $n -lt 5000 ]; do n=$((n + 1)); done
done
"""


def _finish(process: PodProcess) -> tuple[bytes, bytes, int | None]:
    streams = {1: b"", 2: b""}
    with contextlib.closing(process):
        while found := process.read():
            streams[found[0]] += found[1]
    return streams[1], streams[2], process.exit_code


def _alone(job: Job, **keys: Any) -> Job:
    return replace(job, spec=job.spec.model_copy(update=keys), sizes={"worker": 1})


class InsideChecks(OutputChecks):
    def _ready(self, runtime: RuntimeClient, job: Job, *script: str) -> Job:
        """Once each replica has printed something."""
        pods = self._pods(runtime, job, *script)
        job = self._launch(runtime, job, [replace(p, env={"OWN": p.name}) for p in pods])
        self._until(runtime, job, "running", "a started replica must be running and live")

        def printed() -> bool:
            runtime.list_pods(job)
            return all(self._log(runtime, job, pod.name) for pod in pods)

        eventually(printed, self.patience, "read_log must show what a running replica has printed")
        return job

    def test_commands_run_inside_a_replica(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "exec")
        job = self._ready(runtime, job, "pwd; exec sleep 600")
        script = 'echo "$OWN" "$0"; pwd; echo problem >&2; exit 7'
        found = _finish(runtime.exec_in_pod(job, "worker-1", ["/bin/sh", "-c", script, "it's $x"]))
        expected = f"worker-1 it's $x\n{self._log(runtime, job)[0]}\n".encode(), b"problem\n", 7
        fix = "exec_in_pod must use the replica's variables and folder, and keep the streams apart"
        require(found == expected, f"{fix}: got {found}, not {expected}")

        process = runtime.exec_in_pod(job, "worker-0", ["cat"])
        process.write(_BYTES)
        process.close_input()
        require(_finish(process) == (_BYTES, b"", 0), "input must arrive whole, and then end")

        # The new size can arrive after the input that was sent behind it.
        script = "stty size; read line; n=0; until [ \"$(stty size)\" = '30 100' ] || [ $n = 20 ]"
        script += "; do sleep 1; n=$((n + 1)); done; stty size"
        process = runtime.exec_in_pod(job, "worker-0", ["/bin/sh", "-c", script], (24, 80))
        process.read()
        process.resize(30, 100)
        process.write(b"\n")
        require(b"30 100" in _finish(process)[0], "a terminal must take the size that it is given")

        script = 'echo "$OWN"; for pid in ${OARLOCK_PIDS-/proc/[0-9]*}; do'
        script += " cat /proc/${pid#/proc/}/comm; done"
        for name, printed in runtime.run_in_pods(job, ["worker-0", "worker-1"], script, 60).items():
            lines = str(printed).splitlines()
            fix = "run_in_pods must show a script the variables and processes of its replica alone"
            require(lines[0] == name and lines.count("sleep") == 1, f"{fix}: {printed}")

        process = runtime.exec_in_pod(job, "worker-0", ["sleep", "600"])
        self._end(runtime, job)
        with contextlib.suppress(OarlockError):
            require(_finish(process)[2] != 0, "a command that ends with its replica has failed")
        late = runtime.run_in_pods(job, ["worker-0"], "true", 60)["worker-0"]
        require(isinstance(late, OarlockError), "run_in_pods must say that a replica has gone")

    def test_the_first_replica_is_given_input(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "attach")
        job = _alone(job, annotations={STDIN: "pipe"})
        job = self._launch(runtime, job, self._pods(runtime, job, "exec cat"))

        def attached() -> PodProcess | None:
            runtime.list_pods(job)
            with contextlib.suppress(UnavailableError):
                return runtime.attach_to_pod(job)
            return None

        process = eventually(attached, self.patience, "attach_to_pod must reach a started replica")
        process.write(b"one\ntwo\n")
        process.close_input()
        with contextlib.closing(process):
            self._expect(runtime, job, "worker-0", ["one", "two"], "input must arrive, and end")

    def test_usage_is_kept(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "usage")
        job = self._run_to_its_end(runtime, _alone(job), _HUNGRY)
        self._clean_up("release", runtime.release, job)
        path = job.replica_folder("worker-0") / "usage"
        require(path.exists(), f"it claims usage, so it must write {path}")
        seconds, peak = map(float, path.read_text().split())
        require(0.2 < seconds < 30, f"a replica that was busy for 4 s cannot have used {seconds}")
        require(60 << 20 < peak < 1 << 30, f"a replica that held 64 MiB did not peak at {peak}")

    def test_a_warning_comes_before_the_timeout(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "warn_signal")
        job = _alone(job, warn_signal="USR1", warn_before=3597.0, timeout=3600.0)
        job = replace(job, time_left=3600.0)
        job = self._launch(runtime, job, self._pods(runtime, job, _AROUND, _WARNED))
        fix = "warn_signal must reach only the processes that handle it, warn_before the timeout"
        self._expect(runtime, job, "worker-0", ["ready", "warned", "the shell lived"], fix)

    def test_a_warning_comes_before_a_suspension(
        self, runtime: RuntimeClient, jobs: list[Job]
    ) -> None:
        self._needs(runtime, "warn_signal")
        started = [self._ready(runtime, _alone(job, warn_signal="USR1"), _WARNED) for job in jobs]
        for job, interrupted in zip(started, (True, False), strict=True):
            self._end(runtime, job := replace(job, interrupted=interrupted))
            statuses = {state.status for state in runtime.list_pods(job)}
            require(statuses <= {"terminated"}, "a replica that left when warned has not succeeded")
            last = self._log(runtime, job, "worker-0")[-1]
            fix = "stop_pods must send warn_signal before TERM if job.interrupted, and only then"
            require(last == ("warned" if interrupted else "terminated"), f"{fix}: it said {last}")
