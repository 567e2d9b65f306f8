"""What a token may do. Each plugin says which grants its own options and verbs need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from oarlock import JobInfo, JobSpec, QueueInfo, RuntimeClient, Verb
from oarlock_server._errors import RefusedError
from oarlock_server._options import ServerOptions
from oarlock_server._tokens import Token

# A label or annotation with a domain is an order to some part of the cluster, such as to lift
# AppArmor or to use another of Kueue's queues.
_HARMLESS_DOMAINS = ("prometheus.io/", "app.kubernetes.io/", "helm.sh/")
_HARMLESS_KEYS = ("sidecar.istio.io/inject", "linkerd.io/inject")


@dataclass
class Submitter:
    """As `oarlock.Submitter` describes. `table` is the path of what is being checked."""

    token: Token
    runtime_type: str
    server_options: ServerOptions
    table: str = ""

    def has(self, grant: str) -> bool:
        return self.token.role == "admin" or grant in self.token.grants

    def require(self, grant: str, field: str, why: str = "", *, narrower: str = "") -> None:
        if grant and not self.has(grant) and not (narrower and self.has(narrower)):
            needs = f"{why}, so it needs" if why else "needs"
            other = f"; the narrower {narrower} will do too" if narrower else ""
            message = f"{needs} the grant {grant}{other}; ask an administrator for a token with it"
            raise RefusedError(403, message, field=".".join(filter(None, [self.table, field])))

    def require_keys(self, keys: Iterable[str], field: str) -> None:
        for key in keys:
            harmless = "/" not in key or key in _HARMLESS_KEYS or key.startswith(_HARMLESS_DOMAINS)
            if self.runtime_type != "local" and not harmless:
                self.require("pod-patch", f"{field}.{key}", "it has a domain")


def check_job(submitter: Submitter, spec: JobSpec, plugins: Sequence[Any]) -> None:
    """Refuse a job, as it would be stored, that is beyond the token."""
    check_queue(submitter.token, spec.queue or "")
    kind = submitter.runtime_type
    own = [p.grant for p in _declaring(plugins, kind, "grant") if issubclass(p, RuntimeClient)]
    grant = own[0] if own and own[0] is not None else f"runtime.{kind}"
    if not (kind == "local" and submitter.token.account):
        submitter.require(grant, "runtime", f"{spec.runtime} is of type {kind}")
    submitter.require_keys(spec.labels, "labels")
    submitter.require_keys(spec.annotations, "annotations")
    tables = {"options": spec.options}
    tables |= {f"roles.{name}.options": role.options for name, role in spec.roles.items()}
    for where, options in tables.items():
        for name, table in options.items():
            _check_options(replace(submitter, table=f"{where}.{name}"), name, table, plugins)


def _check_options(
    submitter: Submitter, name: str, table: Mapping[str, Any], plugins: Sequence[Any]
) -> None:
    declaring = _declaring(plugins, name, "option_grants", "check_grants")
    for plugin in declaring:
        plugin.check_grants(table, submitter)
    for key in () if declaring else table:
        submitter.require(f"options.{name}", key)


def _declaring(plugins: Sequence[Any], name: str, *attributes: str) -> list[Any]:
    """Those of that name that set such an attribute. One of another name's does not count."""
    return [
        plugin
        for plugin in plugins
        if plugin.name == name
        and any(
            getattr(c, "name", "") == name and vars(c).keys() & {*attributes}
            for c in plugin.__mro__
        )
    ]


def check_verb(submitter: Submitter, verb: type[Verb]) -> None:
    """All but whether the caller owns the job."""
    token = submitter.token
    roles = {"read": ("viewer", "user"), "user": ("user",), "owner": ("user",)}.get(verb.access, ())
    if token.role not in ("admin", *roles):
        allowed = "users" if roles else "administrators"
        raise RefusedError(403, f"{verb.name} is for {allowed}, and {token.user} is not one")
    submitter.require(verb.grant, verb.name)


def check_queue(token: Token, queue: str) -> None:
    if token.role != "admin" and not {"*", queue} & {*token.queues}:
        allowed = ", ".join(token.queues) or "none"
        message = f"{token.user} may not use queue {queue} (allowed: {allowed})"
        raise RefusedError(403, message, field="queue")


def check_member(token: Token, queue: QueueInfo) -> None:
    """`*` does not name a private queue."""
    if queue.private and queue.name not in token.queues:
        message = f"queue {queue.name} is private; ask an administrator for a token that names it"
        raise RefusedError(403, message, field="queue")


def check_priority(queue: QueueInfo, priority: int) -> None:
    if queue.max_priority is not None and priority > queue.max_priority:
        limit = f"the max_priority of queue {queue.name}, which is {queue.max_priority}"
        message = f"{priority} is above {limit}; lower it, or ask an administrator"
        raise RefusedError(403, message, field="priority")


def check_owner(token: Token, job: JobInfo, action: str) -> None:
    if token.role != "admin" and (token.role != "user" or job.user != token.user):
        message = f"{job.id} belongs to {job.user}; only they or an administrator may {action}"
        raise RefusedError(403, message)


def check_account(token: Token, job: JobInfo, account: str | None, action: str) -> None:
    """Owning a local job is not enough to act as its `account`, which is "" for the server's."""
    if token.role == "admin" or account in (None, token.account):
        return
    if not token.account and "local" in token.grants:  # it can do all that the server can
        return
    runs_as = f"the account {account}" if account else "the server's account"
    has = f"is for the account {token.account}" if token.account else "has no account"
    message = f"{job.id} runs as {runs_as}, and this token {has}, so it may not {action}"
    raise RefusedError(403, message)
