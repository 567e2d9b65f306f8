"""The conformance suite for `JobInterface`."""

import contextlib
import re
import socket
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pytest

from oarlock._contracts.gang import NoGang
from oarlock._contracts.job import JobInterface
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import AttemptStatus, Job
from oarlock._model.errors import UnavailableError
from oarlock._model.log import LogRequest
from oarlock._model.options import parse_options
from oarlock._model.pod import Address, Pod
from oarlock._model.spec import JobSpec
from oarlock.testing._memory import MemoryCluster
from oarlock.testing._pod_text import differences, ready_part, temporary_paths, texts
from oarlock.testing._suite import Conformance, attempt_of, eventually, must_not_raise, require

_NAMES_A_HOST = re.compile(r"(^|_)(ADDR|ADDRESS|HOST|HOSTS|ENDPOINTS?|IP|URI|URL)(_|$)")
_LOOPBACK = re.compile(r"localhost|127\.0\.0\.1")
_RESOLVERS = ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr")


class JobConformance(Conformance):
    """Runs the plugin on the in-memory runtime. Override `job_keys` to give it other roles.

    A plugin that creates objects instead of pods overrides `finish` to play their operator.
    """

    scratch_paths: ClassVar[Collection[str]] = ()
    """Temporary paths, such as a cache's, that several replicas name and none needs to share."""

    @pytest.fixture
    def job_keys(self) -> Mapping[str, Any]:
        """A job file that the plugin accepts, less its `framework`."""
        return {"roles": {"worker": {"command": "train", "replicas": 3}}}

    def finish(
        self, cluster: MemoryCluster, job: Job, replica: str, code: int, output: str
    ) -> None:
        """Make a replica print `output` and exit."""
        cluster.print(job.id, replica, output)
        cluster.exit(job.id, replica, code)

    @pytest.fixture
    def make(self, connect: Callable[[], RuntimeClient]) -> Callable[[], JobInterface]:
        """A fixture: a function that makes a new instance of the plugin."""

        def make() -> JobInterface:
            runtime = connect()
            handler: JobInterface = self.plugin(runtime, NoGang(runtime), self.parsed_options())
            return handler

        return make

    @pytest.fixture
    def handler(self, make: Callable[[], JobInterface]) -> JobInterface:
        """A fixture: an instance of the plugin."""
        return make()

    @pytest.fixture
    def job(self, handler: JobInterface, job_keys: Mapping[str, Any], tmp_path: Path) -> Job:
        """A fixture: an attempt of the job that `job_keys` describes, not yet started."""
        with must_not_raise("override the job_keys fixture with a job that the plugin accepts"):
            spec = handler.prepare(
                parse_options(JobSpec, {**job_keys, "framework": handler.framework})
            )
        return attempt_of(spec, tmp_path, "conformance-job")

    @pytest.fixture
    def running(self, handler: JobInterface, job: Job) -> Job:
        """A fixture: `job`, after it has been submitted."""
        handler.submit(job)
        return replace(job, launched=True)

    def _until(self, handler: JobInterface, job: Job, phase: str, fix: str) -> AttemptStatus:
        def reached() -> AttemptStatus | None:
            status = handler.get_status(job)
            return status if status.phase == phase else None

        return eventually(reached, self.patience, fix)

    def _finish_all(self, cluster: MemoryCluster, job: Job, code: int, output: str = "") -> None:
        for role, index in job.members():
            if not job.spec.roles[role].service:
                self.finish(cluster, job, f"{role}-{index}", code, output)

    def test_prepare_is_repeatable(self, handler: JobInterface, job: Job) -> None:
        stored = JobSpec.model_validate_json(job.spec.model_dump_json())
        with must_not_raise("prepare must accept its own result, as `validate --json` prints it"):
            again = handler.prepare(stored)
        require(again == stored, "prepare changes its own result; add each default only once")

    def test_a_dry_run_creates_nothing(
        self, handler: JobInterface, job: Job, cluster: MemoryCluster
    ) -> None:
        cluster.unreachable = True
        with must_not_raise("render must work offline"):
            handler.render(job)

    def test_submit_can_be_repeated_by_a_new_controller(
        self, make: Callable[[], JobInterface], job: Job, cluster: MemoryCluster
    ) -> None:
        make().submit(job)
        objects = set(cluster.objects)
        with must_not_raise("submit is repeated after a crash; accept what exists already"):
            make().submit(job)
        require(
            set(cluster.objects) == objects,
            "a repeated submit made more objects; name them after the job",
        )
        first, again = cluster.requests[0:1], cluster.requests[1:2]
        for old, new in zip(*first, *again, strict=True) if again else ():
            require(
                old == new,
                f"{old.name} differs between calls ({differences(old, new)}); "
                "derive everything from the replica and its peers, never from time or chance",
            )

    def test_addresses_come_from_the_runtime(self, running: Job, cluster: MemoryCluster) -> None:
        pods = [pod.spec for pod in cluster.pods(running.id)]
        hosts = [pod.env.get("OARLOCK_HOST", "") for pod in pods]
        ports = {str(number) for pod in pods for number in pod.ports.values()}
        for pod in pods:
            for name, value in _added(running, pod.role, {**pod.default_env, **pod.env}):
                lacks_host = _NAMES_A_HOST.search(name) and re.search(r"[a-z.]", value)
                require(
                    not _LOOPBACK.search(value)
                    and (not lacks_host or any(h in value for h in hosts)),
                    f"{name}={value} has a hard-coded host; use a peer's .host or .address()",
                )
                numbers = re.findall(r"\.test:(\d+)", value)
                numbers += re.findall(r"^\d{4,5}$", value) if "PORT" in name else []
                require(
                    ports.issuperset(numbers),
                    f"{name}={value} has a hard-coded port; declare it in Role(ports=...), "
                    "and use the peer's .ports or .address()",
                )

    def test_files_and_ready_commands_have_no_address_of_their_own(
        self, handler: JobInterface, running: Job, cluster: MemoryCluster
    ) -> None:
        pods = [pod.spec for pod in cluster.pods(running.id)]
        ports = {str(number) for pod in pods for number in pod.ports.values()}
        for pod in pods:
            # A program may have its own reasons to name the loopback interface.
            given = {
                f"{name} from replica_files": text
                for name, text in pod.files.items()
                if not (text.startswith("#!") or name.endswith(".py"))
            }
            given["ready_command"] = ready_part(pod)
            for name, text in given.items():
                require(
                    ".test" in text or not _LOOPBACK.search(text),
                    f"{name} has a hard-coded host; use a peer's .host or .address()",
                )
                require(
                    ports.issuperset(re.findall(r"\.test:(\d+)", text)),
                    f"{name} has a hard-coded port; declare it in Role(ports=...), "
                    "and use the peer's .ports or .address()",
                )

    def test_hosts_may_be_placeholders(
        self, handler: JobInterface, job: Job, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        names = [f"{role}-{index}" for role, index in job.members()]
        real = {name: f"{name}.cluster.test" for name in names}
        placeholders = {name: job.placeholder(name) for name in names}
        _forbid_looking_up({*real.values(), *placeholders.values()}, monkeypatch)
        fix = "a host may be a placeholder, so pass it on whole"
        with must_not_raise(fix):
            early, late = (_pods_on(handler, job, hosts) for hosts in (real, placeholders))
        for wanted, pod in zip(early, late, strict=True):
            filled = pod.fill({placeholders[name]: real[name] for name in names})
            require(
                filled == wanted,
                f"{pod.name} takes a host apart, or has it where no runtime fills it in "
                f"({differences(wanted, filled)}); {fix}, in a command, a variable or a file",
            )

    def test_replicas_share_no_temporary_path(
        self, running: Job, cluster: MemoryCluster, job_keys: Mapping[str, Any]
    ) -> None:
        allowed = {*self.scratch_paths, *temporary_paths(repr(job_keys))}
        first_user: dict[str, str] = {}
        for pod in (pod.spec for pod in cluster.pods(running.id)):
            for name, text in texts(pod):
                for path in sorted(temporary_paths(text) - allowed):
                    if _is_in_working_dir(running, path):  # which a test keeps in that folder
                        continue
                    require(
                        first_user.setdefault(path, pod.name) == pod.name,
                        f"{first_user[path]} and {pod.name} both use {path} ({name}), but as pods "
                        "each has its own temporary folder; use a port or replica_files, or list "
                        "it in this suite's scratch_paths if they need not share it",
                    )

    def test_one_replica_of_each_role_is_enough(self, handler: JobInterface, job: Job) -> None:
        with must_not_raise("an elastic job may be this small; use len(peers[role]), not indexes"):
            handler.submit(replace(job, sizes=dict.fromkeys(job.sizes, 1)))

    def test_stop_before_start(self, handler: JobInterface, job: Job) -> None:
        with must_not_raise("a job can be stopped before submit; make that a no-op"):
            handler.stop(job)
            live = handler.get_status(job).live
        require(not live, "an attempt that never started must not be live, or it never ends")

    def test_stop_ends_it_and_delete_can_be_repeated(
        self, handler: JobInterface, running: Job, cluster: MemoryCluster
    ) -> None:
        require(handler.get_status(running).live, "get_status must be live while replicas run")
        with must_not_raise("stop is called until the attempt is gone; make it repeatable"):
            for _ in range(2):
                handler.stop(running)
        eventually(
            lambda: not handler.get_status(running).live,
            self.patience,
            "stop must end every replica",
        )
        require(not cluster.pods(), "get_status must stay live until every replica is gone")
        with must_not_raise("deleting what is gone must be no error"):
            for _ in range(2):
                handler.delete(running)
        require(not cluster.objects, "delete must remove every object that submit made")

    def test_update_can_be_repeated(self, handler: JobInterface, running: Job) -> None:
        relabelled = replace(running, spec=running.spec.model_copy(update={"labels": {"a": "b"}}))
        with must_not_raise("update must accept labels that it has applied already"):
            for _ in range(2):
                handler.update(relabelled)

    def test_success_is_seen_without_an_event(
        self,
        make: Callable[[], JobInterface],
        handler: JobInterface,
        running: Job,
        cluster: MemoryCluster,
    ) -> None:
        phase = handler.get_status(running).phase
        require(
            phase in ("pending", "running"),
            f"it is {phase} before any replica has ended; check the success rule",
        )
        cluster.drops_events = True
        self._finish_all(cluster, running, 0)
        fix = "get_status must read the runtime afresh: events get lost, and controllers restart"
        for reader in (handler, make()):
            self._until(reader, running, "succeeded", fix)

    def test_a_failure_is_explained_and_its_log_remains(
        self, handler: JobInterface, running: Job, cluster: MemoryCluster
    ) -> None:
        self._finish_all(cluster, running, 3, "no more data\n")
        status = self._until(
            handler, running, "failed", "when all workers fail, so must the attempt"
        )
        failed = [replica.name for replica in status.replicas if replica.status == "failed"]
        message = status.failure.message if status.failure else ""
        require(any(name in message for name in failed), "the Failure must name the failed replica")
        handler.stop(running)
        handler.delete(running)
        log = handler.get_log(running, LogRequest(replica=failed[0])).data
        require(b"no more data" in log, "logs must remain after delete; save them first")

    def test_unreachable_is_not_gone(
        self, handler: JobInterface, running: Job, cluster: MemoryCluster
    ) -> None:
        cluster.unreachable = True
        with contextlib.suppress(UnavailableError):
            status = handler.get_status(running)
            require(
                status.live and status.phase != "failed",
                "let UnavailableError through; an unreachable job may well be running",
            )

    def test_listeners_hear_of_the_end(
        self, handler: JobInterface, running: Job, cluster: MemoryCluster, stop: threading.Event
    ) -> None:
        heard: list[str] = []
        for kind in ("job", "task"):
            handler.add_event_listener(kind, heard.append)
            handler.runtime.start_listener(kind, stop)
        self._finish_all(cluster, running, 0)
        fix = "add_event_listener must have the listener called with the job's id"
        eventually(lambda: running.id in heard, self.patience, fix)


def _pods_on(handler: JobInterface, job: Job, hosts: Mapping[str, str]) -> Sequence[Pod]:
    """What `submit` would start if the runtime gave these hosts."""
    allot, pods = handler.runtime.allot, list[Pod]()

    def on_hosts(*args: Any, **options: Any) -> dict[str, Address]:
        return {name: Address(hosts[name], a.ports) for name, a in allot(*args, **options).items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(handler.runtime, "allot", on_hosts)
        patch.setattr(handler.runtime, "create_pods", lambda job, new: pods.extend(new))
        handler.submit(job)
    return pods


def _forbid_looking_up(hosts: Collection[str], monkeypatch: pytest.MonkeyPatch) -> None:
    """The failure is no `Exception`, so a plugin that falls back on an error is still caught."""

    def guarded(resolve: Callable[..., object]) -> Callable[..., object]:
        def call(host: object, *args: object, **options: object) -> object:
            fix = "it may be a placeholder, so leave that to the replica"
            require(host not in hosts, f"the plugin looks up the host {host}; {fix}")
            return resolve(host, *args, **options)

        return call

    for name in _RESOLVERS:
        monkeypatch.setattr(socket, name, guarded(getattr(socket, name)))


def _is_in_working_dir(job: Job, path: str) -> bool:
    inside = Path(path).is_relative_to
    return inside(job.spec.working_dir or ".") and not inside(job.folder)


def _added(job: Job, role: str, env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The variables that the framework, and not the job file or the core, has set."""
    own = job.spec.env | job.spec.roles[role].env
    return ((k, v) for k, v in env.items() if k not in own and not k.startswith("OARLOCK_"))
