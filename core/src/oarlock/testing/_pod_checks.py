"""The runtime suite's checks that a replica gets what its `Pod` and `Job` say, seen from inside."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from oarlock._contracts.runtime import RuntimeClient
from oarlock._files.snapshot import pack
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError
from oarlock._model.pod import Endpoint, Pod
from oarlock.testing._runtime_harness import PORTS, RuntimeHarness
from oarlock.testing._suite import eventually, require

_NO_PYTHON = "there is no Python where replicas run"
_PYTHON = f"""\
python=$(command -v python3 || command -v python) || {{ echo {_NO_PYTHON}; exit; }}
exec "$python" -c "$0" "$@"
"""
# It opens its port late, so a client that did not wait finds it closed.
_SERVER = """\
import socket, sys, time
def listen(family, address):
    server = socket.socket(family)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(address)
    server.listen(128)
    return server
time.sleep(1)
try:
    family, *_, address = socket.getaddrinfo(*sys.argv[1:], type=socket.SOCK_STREAM)[0]
    server = listen(family, address)
except OSError:  # its host is a proxy's
    server = listen(socket.AF_INET, ("", int(sys.argv[2])))
while True:
    server.accept()[0].close()
"""
_CLIENT = """\
import socket, sys
socket.create_connection(sys.argv[1:], 10).close()
print("connected")
"""
_MIN_SECRET_LENGTH = 16
_TIME_LEFT = 1.0
_GRACE_PERIOD = 2.0
_NEVER = 3600.0


def _with_spec(job: Job, **keys: Any) -> Job:
    return replace(job, spec=job.spec.model_copy(update=keys))


class PodChecks(RuntimeHarness):
    def _needs(self, runtime: RuntimeClient, capability: str | None = None) -> None:
        if type(self).perform is not RuntimeHarness.perform:
            pytest.skip("it runs no real processes")
        if capability and capability not in runtime.capabilities:
            pytest.skip(f"{capability} is not in its capabilities")

    def _launch(self, runtime: RuntimeClient, job: Job, pods: Sequence[Pod]) -> Job:
        runtime.create_pods(job, pods)
        return replace(job, launched=True)

    def _output(
        self, runtime: RuntimeClient, job: Job, replica: str, fix: str = "replicas must run and end"
    ) -> list[str]:
        """Its log, once it has ended."""

        def ended() -> bool:
            states = (state for state in runtime.list_pods(job) if state.name == replica)
            return any(state.status != "pending" and not state.live for state in states)

        eventually(ended, self.patience, fix)
        return self._log(runtime, job, replica)

    def _expect(
        self, runtime: RuntimeClient, job: Job, replica: str, lines: Sequence[str], fix: str
    ) -> None:
        found = self._output(runtime, job, replica, fix)
        require(found == lines, f"{fix}: {replica} printed {found}, not {lines}")

    def test_a_replica_waits_for_its_peers_port(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime)
        host, ports = runtime.allot(job, PORTS)["worker-1"]
        # The client comes first, so starting pods in the order given is not enough.
        client, _ = self._pods(runtime, job, _PYTHON, _CLIENT, host, str(ports["b"]))
        _, server = self._pods(runtime, job, _PYTHON, _SERVER, host, str(ports["b"]))
        client = replace(client, wait_for=(Endpoint(server.name, host, ports["b"]),))
        job = self._launch(runtime, job, [client, server])

        def client_has_ended() -> bool:
            if self._log(runtime, job, server.name) == [_NO_PYTHON]:
                pytest.skip(_NO_PYTHON)
            states = runtime.list_pods(job)
            return any(
                s.name == client.name and s.status in ("succeeded", "failed") for s in states
            )

        fix = "a pod must start once its wait_for ports accept connections"
        eventually(client_has_ended, self.patience, fix)
        if self._output(runtime, job, client.name, fix) == [_NO_PYTHON]:
            pytest.skip(_NO_PYTHON)
        fix = "a pod must not start until its wait_for ports accept connections"
        self._expect(runtime, job, client.name, ["connected"], fix)

    def test_placeholders_are_filled_in(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime)
        host = runtime.allot(job, PORTS)["worker-0"].host
        if host != job.placeholder("worker-0"):
            pytest.skip("its hosts are not placeholders")
        script, files = 'echo "$0"; echo "$ENV_HOST"; echo "$DEFAULT_HOST"', {}
        if "files" in runtime.capabilities:
            script, files = f'{script}; cat "$FILES/hosts"', {"hosts": host}
        env = {"ENV_HOST": host, **({"FILES": job.placeholder("files")} if files else {})}
        tables = {"env": env, "default_env": {"DEFAULT_HOST": host}, "files": files}
        job = self._launch(runtime, job, self._pods(runtime, job, script, host, **tables))
        seen = [line for n in range(2) for line in self._output(runtime, job, f"worker-{n}")]
        real = next(iter(seen), "")
        require(
            real not in ("", host) and seen == [real] * 2 * (3 + len(files)),
            "allot gave placeholders, so every pod must get the real host in its command, "
            f"variables and files; use Pod.fill. For worker-0's host they got {seen}",
        )

    def test_a_pod_runs_in_the_snapshot(
        self, runtime: RuntimeClient, job: Job, tmp_path: Path
    ) -> None:
        self._needs(runtime)
        folder, archive = tmp_path / "project", job.folder / "snapshot.tar.gz"
        (script := folder / "bin/say").parent.mkdir(parents=True)
        script.write_text("#!/bin/sh\necho as submitted\n")
        script.chmod(0o755)
        job = replace(_with_spec(job, snapshot=True, working_dir=str(folder)), snapshot=archive)
        if not runtime.ships_code:
            try:
                spec = runtime.adapt(job.spec, lambda warning: None)
                runtime.validate(spec)
            except InputError as error:
                pytest.skip(f"it refuses a job with a snapshot: {error}")
            if not spec.snapshot:
                pytest.skip("it runs a job without its snapshot")
        pack(folder, archive, runtime.snapshot_limit(), job.folder)
        script.write_text("#!/bin/sh\necho edited since\n")
        job = self._launch(runtime, job, self._pods(runtime, job, "bin/say"))
        fix = "unpack job.snapshot and run each pod in it, or refuse snapshots in validate"
        for replica in ("worker-0", "worker-1"):
            self._expect(runtime, job, replica, ["as submitted"], fix)

    def test_each_pod_gets_its_files(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "files")
        folder, text = job.placeholder("files"), "it's $(HOME) $$, caf\u00e9"
        pods = self._pods(runtime, job, '"$0/show" "$FILES/own.txt"', folder, env={"FILES": folder})
        show = '#!/bin/sh\ncat "$1"\n'
        pods = [replace(p, files={"show": show, "own.txt": f"{p.name}\n{text}\n"}) for p in pods]
        job = self._launch(runtime, job, pods)
        fix = (
            "it claims files, so write each pod's own Pod.files, make those with #! executable, "
            "and fill in job.placeholder('files')"
        )
        for pod in pods:
            self._expect(runtime, job, pod.name, [pod.name, text], fix)

    def test_an_attempt_has_its_own_secret(
        self, runtime: RuntimeClient, jobs: Sequence[Job]
    ) -> None:
        self._needs(runtime, "secret")
        started = []
        for job in jobs:
            text = f"key={job.placeholder('secret')}"
            script, files = 'echo "$KEY"', {}
            if "files" in runtime.capabilities:
                script, files = f'{script}; cat "$FILES/key"', {"key": text}
            env = {"KEY": text, **({"FILES": job.placeholder("files")} if files else {})}
            pods = self._pods(runtime, job, script, env=env, files=files)
            started.append((self._launch(runtime, job, pods), pods))
        secrets = set()
        for job, pods in started:
            seen = {line for pod in pods for line in self._output(runtime, job, pod.name)}
            secret = min(seen, default="").removeprefix("key=")
            require(
                seen == {f"key={secret}"}
                and len(secret) >= _MIN_SECRET_LENGTH
                and secret != job.placeholder("secret"),
                "it claims secret, so replace job.placeholder('secret') with attempt_secret(job) "
                f"in every pod's variables and files; they got {sorted(seen)}",
            )
            require(
                secret not in repr(runtime.render_pods(job, pods)),
                "render_pods shows the secret, which a dry run would print; keep the placeholder",
            )
            secrets.add(secret)
        require(len(secrets) == len(jobs), "two jobs got the same secret; use attempt_secret(job)")

    def test_replicas_end_at_the_timeout(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "timeout")
        # Earlier attempts have used up the rest.
        job = replace(_with_spec(job, timeout=_NEVER), time_left=_TIME_LEFT)
        pods, began = self._pods(runtime, job, "exec sleep 600"), time.monotonic()
        job = self._launch(runtime, job, pods)
        fix = "it claims timeout, so replicas must fail after job.time_left, without stop_pods"
        self._until(runtime, job, "failed", fix)
        require(
            time.monotonic() - began >= _TIME_LEFT,
            "replicas ended before job.time_left had passed, which counts as a failure; round up",
        )

    def test_kill_follows_the_grace_period(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime)
        per_pod = "grace_period" in runtime.capabilities
        source = "Pod.grace_period" if per_pod else "job.spec.grace_period"
        job = _with_spec(job, grace_period=_NEVER if per_pod else _GRACE_PERIOD)
        script = "trap '' TERM; echo ready; exec sleep 600"
        pods = self._pods(runtime, job, script, grace_period=_GRACE_PERIOD if per_pod else None)
        job = self._launch(runtime, job, pods)
        self._until(runtime, job, "running", "a started replica must be running and live")
        eventually(
            lambda: all(self._log(runtime, job, pod.name) for pod in pods),
            self.patience,
            "read_log must show what a running replica has printed",
        )
        began = time.monotonic()
        self._end(runtime, job, fix=f"a replica that ignores TERM must get KILL after {source}")
        require(
            time.monotonic() - began >= _GRACE_PERIOD - 1,  # its clock may count whole seconds
            f"stop_pods killed replicas before {source} had passed; send TERM first, and wait",
        )
