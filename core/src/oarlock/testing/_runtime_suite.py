"""The conformance suite for `RuntimeClient`."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import pytest

from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.errors import NotFoundError
from oarlock._model.job import FrameworkVersion
from oarlock.testing._inside_checks import InsideChecks
from oarlock.testing._runtime_harness import PORTS, SCRIPT
from oarlock.testing._suite import eventually, must_not_raise, require

_GREETING = "it's $(HOME) $$"
_OUTPUT = f"{_GREETING}\nsecond\n"


class RuntimeConformance(InsideChecks):
    """Starts short shell scripts on the runtime. One that runs nothing overrides `perform`.

    A check of something optional is skipped if the runtime does without: events, placeholders,
    snapshots, and each of `capabilities`. That of start order needs Python where replicas run.
    """

    kind: ClassVar[FrameworkVersion] = FrameworkVersion("ConfigMap", "v1")
    """A kind of object that may have a table of text under `data`."""

    def _create(self, runtime: RuntimeClient, job: Job, code: int | None) -> None:
        env = {"GREETING": _GREETING, "CODE": "" if code is None else str(code)}
        defaults = {"GREETING": "env must outrank default_env"}
        runtime.create_pods(job, self._pods(runtime, job, SCRIPT, env=env, default_env=defaults))

    def _start(self, runtime: RuntimeClient, job: Job, code: int | None) -> Job:
        self._create(runtime, job, code)
        self.perform(runtime, job, _OUTPUT, code)
        return replace(job, launched=True)

    def test_identity_is_stable(
        self, runtime: RuntimeClient, connect: Callable[[], RuntimeClient]
    ) -> None:
        require(
            runtime.cluster_id() == connect().cluster_id(), "cluster_id differs between clients"
        )
        kind = runtime.job_framework_version("distributed", "command")
        require(
            runtime.get_job_type_framework(kind) == ("distributed", "command"),
            "get_job_type_framework must be the inverse of job_framework_version",
        )

    def test_nodes(self, runtime: RuntimeClient) -> None:
        quota = runtime.list_node_quota()
        require(quota.nodes, "list_node_quota must list the nodes that can take replicas")
        require(not any((quota.idle - quota.total).values()), "no more can be idle than there is")

    def test_addresses_are_distinct_and_kept(
        self, runtime: RuntimeClient, connect: Callable[[], RuntimeClient], jobs: Sequence[Job]
    ) -> None:
        allocated = [runtime.allot(job, PORTS) for job in jobs]
        require(
            connect().allot(jobs[0], PORTS) == allocated[0],
            "allot differs between calls; store an attempt's addresses, or derive them from it",
        )
        for job, addresses in zip(jobs, allocated, strict=True):
            for name, (host, _) in addresses.items():
                require(
                    host == job.placeholder(name) or not host.endswith(".invalid"),
                    f"{name} has the host {host}; a placeholder must be job.placeholder({name!r})",
                )
        # Each replica's placeholder is its own, so replicas that have them may share port numbers.
        ends = [
            (a.host, port) for one in allocated for a in one.values() for port in a.ports.values()
        ]
        require(
            len(set(ends)) == len(ends) == 8,
            "a host and port is hard-coded or shared; every replica of every job needs its own",
        )

    @pytest.mark.parametrize(("code", "status"), [(0, "succeeded"), (3, "failed")])
    def test_exits_are_seen_without_events_and_logs_remain(
        self,
        runtime: RuntimeClient,
        connect: Callable[[], RuntimeClient],
        job: Job,
        code: int,
        status: str,
    ) -> None:
        job = self._start(runtime, job, code)
        later = connect()
        fix = f"a new client, with no listener, must see replicas that exit with {code} as {status}"
        states = self._until(later, job, status, fix)
        require([state.exit_code for state in states] == [code] * 2, "report each exit_code")
        self._end(later, job)
        later.release(job)
        lines = self._log(connect(), job)
        require(
            sorted(lines) == sorted(_OUTPUT.splitlines()),
            f"after release the log must still hold both streams, and env as it was given: {lines}",
        )
        pages = self._log(later, job, lines=1), self._log(later, job, lines=1, position="end")
        require(pages == (lines[:1], lines[1:]), "read_log must page from either end; use LogFile")

    def test_no_replica_starts_twice(
        self, runtime: RuntimeClient, connect: Callable[[], RuntimeClient], job: Job
    ) -> None:
        launched = self._start(runtime, job, 0)
        before = self._until(runtime, launched, "succeeded", "replicas must run to their end")
        with must_not_raise("create_pods is repeated after a crash; skip what was started"):
            self._create(connect(), job, None)
        require(
            runtime.list_pods(launched) == before and len(self._log(runtime, job)) == 2,
            "a repeated create_pods started a replica again; record each start where it lasts",
        )

    def test_stop_ends_only_that_job(
        self, runtime: RuntimeClient, connect: Callable[[], RuntimeClient], jobs: Sequence[Job]
    ) -> None:
        doomed, spared = (self._start(runtime, job, None) for job in jobs)
        for job in (doomed, spared):
            self._until(runtime, job, "running", "a started replica must be running and live")
        self._end(connect(), doomed)
        statuses = {state.status for state in runtime.list_pods(doomed)}
        require(statuses <= {"terminated"}, f"a stopped replica must be terminated, not {statuses}")
        with must_not_raise("releasing what is gone must be no error"):
            for _ in range(2):
                runtime.release(doomed)
        self._until(runtime, spared, "running", "stop_pods and release must leave other jobs alone")

    def test_stop_before_start(self, runtime: RuntimeClient, job: Job) -> None:
        with must_not_raise("an attempt can be stopped, read and released before it has started"):
            require(not self._log(runtime, job), "a replica that never started has an empty log")
            self._end(runtime, job)
            runtime.release(job)

    def test_listeners_hear_of_an_exit(
        self, runtime: RuntimeClient, job: Job, stop: threading.Event
    ) -> None:
        if type(runtime).start_listener is RuntimeClient.start_listener:
            pytest.skip("it has no events, so the controller looks on a timer")
        heard: list[str] = []
        runtime.register_listener("task", heard.append)
        runtime.start_listener("task", stop)
        job = self._start(runtime, job, None)
        self._until(runtime, job, "running", "a started replica must be running and live")
        heard.clear()
        runtime.stop_pods(job)
        fix = "start_listener must call notify('task', job.id) when a replica ends"
        eventually(lambda: job.id in heard, self.patience, fix)

    def test_objects(self, runtime: RuntimeClient, connect: Callable[[], RuntimeClient]) -> None:
        name, kind = "conformance", self.kind
        metadata = {"name": name, "labels": {"suite": "yes"}}
        require(runtime.get(kind, name) is None, "get must return None for an absent object")
        runtime.create(kind, {"metadata": metadata, "data": {"a": "1", "b": "2"}})
        with must_not_raise("create must accept a name that exists"):
            kept = runtime.create(kind, {"metadata": metadata})
        require(
            kept.get("data") == {"a": "1", "b": "2"}, "create must return what exists, unchanged"
        )
        patched = runtime.patch(kind, name, {"data": {"a": None, "c": "3"}})
        require(patched["data"] == {"b": "2", "c": "3"}, "patch must be a JSON merge patch")
        runtime.update(kind, {"metadata": metadata, "data": {"d": "4"}})
        found = [connect().list(kind, {"suite": value}) for value in ("yes", "no")]
        require(
            [[m["data"] for m in one] for one in found] == [[{"d": "4"}], []],
            "update must replace, and list select by label",
        )
        with must_not_raise("deleting what is gone must be no error"):
            for _ in range(2):
                runtime.delete(kind, name)
        with contextlib.suppress(NotFoundError):
            runtime.patch(kind, name, {})
            pytest.fail("patch must raise NotFoundError for an absent object")
