"""Joins the manager to a runtime: jobs and pods in, gangs and forecasts out."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast, get_args

from pydantic import BaseModel, ValidationError

from oarlock import (
    Gang,
    InputError,
    Job,
    Manifest,
    Pod,
    QuotaSummary,
    RuntimeClient,
    UnavailableError,
)
from oarlock_kubernetes import KubernetesRuntime
from oarlock_placement import _forecast, _history, _sources
from oarlock_placement._cache import CandidateCache
from oarlock_placement._candidates import Candidates
from oarlock_placement._ledger import Ledger, Task
from oarlock_placement._manager import Manager, hold_name
from oarlock_placement._objects import EXCLUSIVE_ANNOTATION, HOLD_ANNOTATION
from oarlock_placement._options import JobOptions, PlacementOptions, Strategy
from oarlock_placement._request import Request, request_for


class Service:
    def __init__(self, runtime: RuntimeClient, options: PlacementOptions) -> None:
        self._runtime = runtime
        self._options = options
        self._ledger = Ledger(runtime.context.plugin_folder / "placement.db")
        self._stop = threading.Event()
        self._policies = runtime.context.policies()
        self._watched: Callable[[], CandidateCache] | None = None
        # Any runtime's jobs can be judged against a listing, as the pods that they would be.
        self._renderer = (
            runtime
            if isinstance(runtime, KubernetesRuntime)
            else KubernetesRuntime(runtime.context)
        )

    @cached_property
    def _manager(self) -> Manager:
        made = Manager(self._runtime, self._ledger, self._options, self._refresh, self._policies)
        kept: Manager = vars(self).setdefault("_manager", made)  # two threads may be here
        return kept

    def _refresh(self) -> CandidateCache:
        if self._runtime is not self._renderer:
            return _sources.from_quota(self._runtime)
        if self._watched is None:
            self._watched = _sources.watch(self._renderer, self._manager.expire, self._stop)
        return self._watched()

    def close(self) -> None:
        self._stop.set()
        for policy in self._policies:
            policy.close()
        self._ledger.close()

    # Gangs

    def create(self, job: Job, pods: Sequence[Pod]) -> Gang:
        def request() -> Request:
            refused = self._manager.refused_nodes(job)
            return self._request(job, pods, self._renderer.admitted_spec, None, refused)

        return _gang(self._manager.schedule(job, request))

    def get(self, job: Job) -> Gang | None:
        task = self._manager.task(job)
        if task and task.state == "success" and job.launched and self._withdraw(job, task):
            task = self._manager.task(job)
        return _gang(task) if task else None

    def _withdraw(self, job: Job, task: Task) -> bool:
        """Give up a gang whose pods were not all bound in time, or wait on a node that is down."""
        if not self._manager.overdue(task):
            return False
        fleet = self._manager.settle().view("now").fleet
        down = {node.name for node in fleet.nodes if node.problem == "not ready"}
        pending = [r for r in self._runtime.list_pods(job) if r.status == "pending"]
        stuck = [r for r in pending if r.node is None or r.node in down]
        if stuck:
            nodes, first = json.loads(task.nodes), stuck[0]
            why = f"its node {first.node} is not ready" if first.node else first.reason or "unbound"
            reason = f"withdrawn, because {first.name} did not start in time: {why}"
            self._manager.fail(task, reason, sorted({nodes[r.role][r.index] for r in stuck}))
        return bool(stuck)

    def delete(self, job: Job) -> None:
        self._manager.complete(job.id)

    def _request(
        self,
        job: Job,
        pods: Sequence[Pod],
        render: Callable[[Job, Pod], Manifest],
        strategy: Strategy | None,
        avoid: Sequence[str] = (),
    ) -> Request:
        own = JobOptions.model_validate(job.spec.options.get("placement", {})).strategy
        options, chosen = self._renderer.options, strategy or own or self._options.strategy
        request = request_for(job, pods, render, options.gpu_resource, chosen, avoid)
        return replace(request, namespace=options.namespace or "")

    # Looking

    def nodes(self) -> QuotaSummary:
        return self._manager.nodes()

    def history(
        self, decision: str | None, before: str | None, limit: int, *, forecasts: bool
    ) -> list[dict[str, Any]]:
        if decision is not None:
            return [_history.detail(self._ledger, decision)]
        return _history.page(self._ledger, before, limit, forecasts=forecasts)

    def forecast(
        self, jobs: Sequence[Job], listing: Sequence[Manifest] | None, strategy: str | None
    ) -> list[dict[str, Any]]:
        if strategy not in (None, *get_args(Strategy)):
            raise InputError(f"must be one of {', '.join(get_args(Strategy))}", field="strategy")
        live = listing is None and self._runtime is self._renderer
        render = self._admitted_if_possible if live else self._renderer.pod_spec
        requests = [
            self._request(job, _sample_pods(job), render, cast("Strategy | None", strategy))
            for job in jobs
        ]
        context = self._runtime.context
        with contextlib.ExitStack() as stack:
            # Policies of its own, as a server may be asked for several forecasts at once.
            policies = [stack.enter_context(contextlib.closing(p)) for p in context.policies()]
            cache, candidates = stack.enter_context(self._candidates(listing))
            results = [*_forecast.forecast(cache, candidates, requests, self._options, policies)]
        with self._ledger.transaction():
            for request, result in zip(requests, results, strict=True):
                where = context.name if listing is None else ""
                result["id"] = _forecast.record(
                    self._ledger, where, request, result, context.clock()
                )
            self._ledger.prune(self._options.history)
        return results

    def _admitted_if_possible(self, job: Job, pod: Pod) -> Manifest:
        """A forecast is about nodes, so a full quota does not stop it."""
        with contextlib.suppress(UnavailableError):
            return self._renderer.admitted_spec(job, pod)
        return self._renderer.pod_spec(job, pod)

    @contextlib.contextmanager
    def _candidates(
        self, listing: Sequence[Manifest] | None
    ) -> Iterator[tuple[CandidateCache, Candidates]]:
        if listing is None:
            with self._manager.candidates() as found:
                yield found
        else:
            cache = _sources.from_listing(listing, self._renderer.options.gpu_resource)
            yield cache, cache.view("now").copy()


def _sample_pods(job: Job) -> list[Pod]:
    """One of each role. Nothing has checked its options: a forecast needs no framework or queue."""
    own, cluster = job.spec.options, KubernetesRuntime
    _check(JobOptions, own.get("placement"), "options.placement")
    _check(cluster.job_options_model, own.get("kubernetes"), "options.kubernetes")
    pods = []
    for name, role in job.spec.roles.items():
        where = f"roles.{name}.options.kubernetes"
        _check(cluster.role_options_model, role.options.get("kubernetes"), where)
        image = role.image or job.spec.image
        pods.append(
            Pod(role=name, index=0, command=(), env={}, resources=role.resources, image=image)
        )
    return pods


def _check(model: type[BaseModel], table: object, field: str) -> None:
    try:
        model.model_validate(table or {})
    except ValidationError as error:
        first = error.errors()[0]
        path, message = [field, *map(str, first["loc"])], first["msg"]
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            path, message = [*path, cause.field], cause.message
        raise InputError(message, field=".".join(filter(None, path))) from None


def _gang(task: Task) -> Gang:
    if task.state != "success":
        waiting = Gang(name=task.id, state="waiting", reason=f"placement: {task.reason}")
        return replace(waiting, state="withdrawn") if task.state == "failed" else waiting
    request, nodes = Request.loads(task.request), json.loads(task.nodes)
    claim = {EXCLUSIVE_ANNOTATION: "true"} if request.strategy == "exclusive" else {}
    details = {
        f"{shape.role}-{index}": (
            node if shape.pinned else None,
            {HOLD_ANNOTATION: hold_name(task.id, f"{shape.role}-{index}"), **claim},
        )
        for shape in request.shapes
        for index, node in enumerate(nodes[shape.role])
    }
    return Gang(name=task.id, details=details)
