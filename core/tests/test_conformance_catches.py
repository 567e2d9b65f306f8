"""The conformance suites' checks fail on broken plugins, and say why."""

import contextlib
import inspect
import itertools
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from oarlock import Address, InputError, ReplicatedJob, Role, RuntimeClient, UnavailableError
from oarlock._builtin.local.runtime import LocalRuntime
from oarlock.testing import JobConformance, RuntimeConformance

COUNTER = itertools.count()


class Checks:
    """Runs one check of the suite that the test class inherits, on a plugin made for the test."""

    def __init_subclass__(cls):
        for name in dir(cls):
            if name.startswith("test_") and name not in vars(cls):
                setattr(cls, name, None)  # only the suite's fixtures are wanted

    @pytest.fixture
    def check(self, request):
        def check(test, **members):
            self.plugin = type("Changed", (self.plugin,), members)
            names = list(inspect.signature(test).parameters)[1:]
            test(self, *map(request.getfixturevalue, names))

        return check


def fails(message):
    return pytest.raises(pytest.fail.Exception, match=message)


@contextlib.contextmanager
def not_skipped():
    try:
        yield
    except pytest.skip.Exception as skip:
        raise AssertionError(f"the check was skipped: {skip}") from None


# Runtimes


def starting(pod=lambda job, pod: pod, job=lambda job: job):
    """Members of a runtime that changes what it is asked to start."""

    def create_pods(self, given, pods):
        LocalRuntime.create_pods(self, job(given), [pod(given, one) for one in pods])

    return {"create_pods": create_pods}


def with_secret(make):
    def change(job, pod):
        return pod.fill({job.placeholder("secret"): make(job, pod)})

    return starting(change)


def giving_hosts(host):
    def allot(self, job, ports, *, dry_run=False):
        held = LocalRuntime.allot(self, job, ports, dry_run=dry_run)
        return {name: Address(host(job, name), address.ports) for name, address in held.items()}

    return {"allot": allot}


def filling(*unfilled):
    """Members of a runtime with placeholders, which fills them in except in the named fields."""

    def fill(job, pod):
        filled = pod.fill({job.placeholder(f"worker-{n}"): "127.0.0.1" for n in range(2)})
        return replace(filled, **{field: getattr(pod, field) for field in unfilled})

    return giving_hosts(lambda job, name: job.placeholder(name)) | starting(fill)


def render_with_secret(self, job, pods):
    return [{"secret": self.attempt_secret(job)}]


def waiting_for_itself(job, pod):
    return replace(pod, wait_for=tuple(end._replace(port=pod.ports["a"]) for end in pod.wait_for))


def refuse_snapshots(self, spec):
    raise InputError("is not supported", field="snapshot")


R = RuntimeConformance
ORDER, SNAPSHOT = R.test_a_replica_waits_for_its_peers_port, R.test_a_pod_runs_in_the_snapshot
FILES, SECRET = R.test_each_pod_gets_its_files, R.test_an_attempt_has_its_own_secret
TIMEOUT, GRACE = R.test_replicas_end_at_the_timeout, R.test_kill_follows_the_grace_period
HOSTS, ADDRESSES = R.test_placeholders_are_filled_in, R.test_addresses_are_distinct_and_kept
EVENTS = R.test_listeners_hear_of_an_exit
BROKEN_RUNTIMES = {
    "no start order": (
        ORDER,
        starting(lambda job, pod: replace(pod, wait_for=())),
        "must not start until its wait_for ports",
    ),
    "no snapshot": (
        SNAPSHOT,
        starting(job=lambda job: replace(job, snapshot=None)),
        "unpack job.snapshot.*edited since",
    ),
    "no files": (FILES, starting(lambda job, pod: replace(pod, files={})), "it claims files"),
    "another's files": (
        FILES,
        starting(lambda job, pod: replace(pod, files={**pod.files, "own.txt": "worker-1"})),
        "each pod's own Pod.files",
    ),
    "no secret": (SECRET, {"attempt_secret": lambda _, job: job.placeholder("secret")}, "claims"),
    "short secret": (SECRET, with_secret(lambda job, pod: job.id), "it claims secret"),
    "secret per pod": (SECRET, with_secret(lambda job, pod: pod.name * 9), "it claims secret"),
    "fixed secret": (SECRET, with_secret(lambda job, pod: "x" * 64), "got the same secret"),
    "shown secret": (SECRET, {"render_pods": render_with_secret}, "render_pods shows the secret"),
    "early timeout": (
        TIMEOUT,
        starting(lambda job, pod: replace(pod, command=("false",))),
        "ended before job.time_left",
    ),
    "no grace period": (
        GRACE,
        starting(lambda job, pod: replace(pod, grace_period=0)),
        "killed replicas before Pod.grace_period",
    ),
    "no grace period, unclaimed": (
        GRACE,
        {"capabilities": (), **starting(lambda job, pod: replace(pod, grace_period=0))},
        "killed replicas before job.spec.grace_period",
    ),
    **{
        f"placeholder in {field}": (HOSTS, filling(field), "use Pod.fill")
        for field in ("command", "env", "default_env", "files")
    },
    "wrong placeholder": (
        ADDRESSES,
        giving_hosts(lambda job, name: job.placeholder("worker-0")),
        r"must be job.placeholder\('worker-1'\)",
    ),
}
# These are found by waiting in vain.
STUCK_RUNTIMES = {
    "waits for the wrong port": (
        ORDER,
        starting(waiting_for_itself),
        "must start once its wait_for ports",
    ),
    "the whole timeout each attempt": (
        TIMEOUT,
        starting(job=lambda job: replace(job, time_left=job.spec.timeout)),
        "it claims timeout",
    ),
    "the job's grace period": (
        GRACE,
        starting(lambda job, pod: replace(pod, grace_period=None)),
        "must get KILL after Pod.grace_period",
    ),
    "silent listener": (EVENTS, {"start_listener": lambda *_: None}, "must call notify"),
}


def cases(table):
    return pytest.mark.parametrize(("test", "members", "message"), table.values(), ids=table)


class TestRuntimes(Checks, RuntimeConformance):
    plugin = LocalRuntime

    @cases(BROKEN_RUNTIMES)
    def test_a_broken_one_fails(self, check, test, members, message):
        with not_skipped(), fails(message):
            check(test, **members)

    @cases(STUCK_RUNTIMES)
    def test_a_stuck_one_fails(self, check, monkeypatch, test, members, message):
        real = inspect.getmodule(R._until).eventually

        def brief(probe, seconds, fix):  # every other wait keeps its patience
            return real(probe, 0.2 if message in fix else seconds, fix)

        for method in (R._until, test):
            monkeypatch.setattr(inspect.getmodule(method), "eventually", brief)
        with not_skipped(), fails(message):
            check(test, **members)

    @pytest.mark.parametrize("test", [HOSTS, ORDER])
    def test_placeholders_that_are_filled_in_pass(self, check, test):
        with not_skipped():
            check(test, **filling())

    def test_replicas_with_placeholders_may_share_port_numbers(self, check):
        def allot(self, job, ports, *, dry_run=False):
            names = (f"{role}-{index}" for role, index in job.members())
            return {name: Address(job.placeholder(name), {"a": 1, "b": 2}) for name in names}

        check(ADDRESSES, allot=allot)

    @pytest.mark.parametrize(
        ("test", "members", "why"),
        [
            (EVENTS, {"start_listener": RuntimeClient.start_listener}, "no events"),
            (SNAPSHOT, {"validate": refuse_snapshots}, "refuses a job with a snapshot"),
            (ORDER, {"capture_environment": lambda _: {"PATH": "/nonexistent"}}, "no Python"),
            *((test, {"capabilities": ()}, "capabilities") for test in (FILES, SECRET, TIMEOUT)),
        ],
    )
    def test_what_is_optional_is_not_demanded(self, check, test, members, why):
        with pytest.raises(pytest.skip.Exception, match=why):
            check(test, **members)

    @pytest.fixture
    def tear_down(self, context, tmp_path):
        """Runs the `jobs` fixture to its end, with `method` raising each of `errors` in turn."""

        def tear_down(method, errors, calls):
            def spy(name):
                def call(job, **options):
                    calls.append((name, job.id.rpartition("-")[0]))
                    if name == method and (error := next(errors, None)):
                        raise error

                return call

            with contextlib.closing(LocalRuntime(context)) as runtime:
                runtime.stop_pods, runtime.release = spy("stop_pods"), spy("release")
                runtime.list_pods = lambda job: ()
                list(inspect.unwrap(R.jobs)(self, runtime, {}, tmp_path))

        return tear_down

    @pytest.mark.parametrize("method", ["stop_pods", "release"])
    def test_a_teardown_error_is_reported_and_the_rest_is_done(self, tear_down, method):
        calls = []
        with fails(f"{method} failed after the test, so suite-b-.*a real bug"):
            tear_down(method, iter([ValueError("a real bug")]), calls)
        assert calls == [(m, f"suite-{n}") for n in "ba" for m in ("stop_pods", "release")]

    @pytest.mark.parametrize("method", ["stop_pods", "release"])
    def test_teardown_waits_out_an_outage_but_not_for_ever(self, tear_down, method):
        calls = []
        tear_down(method, iter([UnavailableError("down")] * 2), calls)
        assert calls.count((method, "suite-b")) == 3
        self.patience = 0
        with fails(f"{method} failed after the test.*down"):
            tear_down(method, itertools.repeat(UnavailableError("down")), calls)


# Frameworks


class Pair(ReplicatedJob):
    framework = "pair"
    roles = {"head": Role(ports=["main"], service=True), "worker": Role()}  # noqa: RUF012


def head(replica):
    return replica.peers["head"][0]


def variable(value):
    return {"environment": lambda _, replica, peers: {"MEET": value(replica)}}


def file(text):
    return {"replica_files": lambda _, replica: {"meet": text(replica)}}


def ready(word):
    return {"ready_command": lambda _, replica: ["probe", word(replica)]}


def command(word):
    return {"command": lambda _, replica: ["train", word(replica)]}


def startup(source):
    return {"python_startup": lambda _, replica: source(replica)}


def look_up(resolve):
    def address(replica):
        with contextlib.suppress(Exception):
            resolve(head(replica).host)
        return head(replica).host

    return variable(address)


J = JobConformance
TEMPORARY, PLACEHOLDERS = J.test_replicas_share_no_temporary_path, J.test_hosts_may_be_placeholders
PURE = J.test_submit_can_be_repeated_by_a_new_controller
OWN = J.test_files_and_ready_commands_have_no_address_of_their_own
SHARED = "head-0 and worker-0 both use "
BROKEN_FRAMEWORKS = {
    **{
        f"temporary path in {way.__name__}": (TEMPORARY, way(lambda _: "/tmp/s"), f"{SHARED}/tmp/s")
        for way in (variable, file, ready, command, startup)
    },
    **{
        text: (TEMPORARY, variable(lambda _, text=text: text), SHARED)
        for text in (
            "unix:///tmp/head.sock",
            "--store=/dev/shm/store",
            '"${TMPDIR:-/tmp}"/head.sock',
            "$TMPDIR/$OARLOCK_JOB_ID.sock",
            "os.path.join(tempfile.gettempdir(), 'head.sock')",
        )
    },
    "gettempdir": (TEMPORARY, variable(lambda r: f"{tempfile.gettempdir()}/{r.job.id}"), SHARED),
    "the job's folder": (TEMPORARY, variable(lambda r: str(r.job.folder / "sock")), SHARED),
    **{
        f"short host in {way.__name__}": (
            PLACEHOLDERS,
            way(lambda replica: head(replica).host.partition(".")[0]),
            f"takes a host apart.*{named}",
        )
        for way, named in ((variable, "MEET"), (file, "meet from"), (ready, "ready_command"))
    },
    "host cut in startup": (PLACEHOLDERS, startup(lambda r: r.host[:9]), "fills it in .python_st"),
    "host as numbers": (
        PLACEHOLDERS,
        variable(lambda replica: str(int(replica.host.rpartition(".")[2]))),
        "pass it on whole .it raised",
    ),
    "gethostbyname": (PLACEHOLDERS, look_up(lambda h: socket.gethostbyname(h)), "looks up"),
    "getaddrinfo": (PLACEHOLDERS, look_up(lambda h: socket.getaddrinfo(h, 0)), "looks up"),
    "getfqdn": (PLACEHOLDERS, look_up(socket.getfqdn), "looks up"),
    "changing file": (PURE, file(lambda _: str(next(COUNTER))), "calls .meet from replica_files"),
    "changing probe": (PURE, ready(lambda _: str(next(COUNTER))), "calls .*ready_command"),
    "own host in file": (OWN, file(lambda _: "localhost slots=2"), "files has a hard-coded host"),
    "own host in probe": (OWN, ready(lambda _: "127.0.0.1"), "command has a hard-coded host"),
    "own port in file": (OWN, file(lambda r: f"{r.host}:22"), "files has a hard-coded port"),
    "own port in probe": (OWN, ready(lambda r: f"{r.host}:22"), "command has a hard-coded port"),
}


class TestFrameworks(Checks, JobConformance):
    plugin = Pair

    @pytest.fixture
    def job_keys(self):
        role = {"command": "train --data /tmp/the-users-own"}
        return {"roles": {"head": role, "worker": role}}

    @cases(BROKEN_FRAMEWORKS)
    def test_a_broken_one_fails(self, check, test, members, message):
        with fails(message):
            check(test, **members)

    @pytest.mark.parametrize(
        "text",
        [
            lambda replica: f"/tmp/{replica.name}.sock",
            lambda replica: "/tmp/log.$OARLOCK_INDEX $(mktemp /tmp/a.XXXXXX) /tmp /data/tmp/x",
            lambda replica: "$OARLOCK_OUTPUT_DIR/tmp/x ${OARLOCK_OUTPUT_DIR}/tmp/x",
            lambda replica: str(Path(replica.job.spec.working_dir, "train.py")),
            lambda replica: "/tmp/cache",
        ],
    )
    def test_a_path_that_is_not_shared_passes(self, check, text):
        self.scratch_paths = ["/tmp/cache"]
        check(TEMPORARY, **variable(text))

    @pytest.mark.parametrize("test", [PLACEHOLDERS, PURE, OWN])
    def test_addresses_that_are_passed_on_whole_pass(self, check, test):
        def address(replica):
            return f"tcp://{head(replica).address()}"

        check(test, **variable(address), **file(address), **ready(address))
