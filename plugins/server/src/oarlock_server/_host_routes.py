"""Queues, nodes, placement, the installation and tokens."""

import logging
from typing import Annotated, Any, Literal

from fastapi import Query, Response

from oarlock import InputError, NotFoundError, PluginInfo, QueueInfo, Verb
from oarlock_server import _wire as wire
from oarlock_server._grants import check_verb
from oarlock_server._job_routes import bundles
from oarlock_server._service import ADMIN, Call, new_router, reply
from oarlock_server._tokens import Token

router = new_router("host")
_log = logging.getLogger("oarlock")
_Documents = list[dict[str, Any]]


@router.get("/whoami", response_model=Token)
async def whoami(call: Call) -> Response:
    return reply(Token, call.token)


# Queues


@router.get("/queues", response_model=list[QueueInfo])
def list_queues(call: Call) -> Response:
    return reply(list[QueueInfo], call.reader.queues.list())


@router.post("/queues", response_model=QueueInfo, status_code=201, dependencies=ADMIN)
def create_queue(call: Call, body: wire.NewQueue) -> Response:
    return reply(QueueInfo, call.actor.queues.create(**body.model_dump(exclude_unset=True)), 201)


@router.patch("/queues/{name}", response_model=QueueInfo, dependencies=ADMIN)
def update_queue(
    call: Call, name: str, body: wire.QueueChange, runtime: str | None = None
) -> Response:
    """Only the keys that are given change; `max`, `min` and `max_per_user` merge."""
    settings = body.model_dump(exclude_unset=True)
    return reply(QueueInfo, call.actor.queues.update(name, runtime=runtime, **settings))


@router.post("/queues/{name}/open", response_model=QueueInfo, dependencies=ADMIN)
def open_queue(call: Call, name: str, runtime: str | None = None) -> Response:
    return reply(QueueInfo, call.actor.queues.open(name, runtime=runtime))


@router.post("/queues/{name}/close", response_model=QueueInfo, dependencies=ADMIN)
def close_queue(call: Call, name: str, runtime: str | None = None) -> Response:
    return reply(QueueInfo, call.actor.queues.close(name, runtime=runtime))


@router.delete("/queues/{name}", status_code=204, dependencies=ADMIN)
def delete_queue(call: Call, name: str) -> None:
    call.actor.queues.delete(name)


# Nodes and placement


@router.get("/runtimes", response_model=list[wire.RuntimeInfo])
def list_runtimes(call: Call) -> Response:
    types = call.service.hosting.runtimes().items()
    found = [wire.RuntimeInfo(name, kind, n == 0) for n, (name, kind) in enumerate(types)]
    return reply(list[wire.RuntimeInfo], found)


@router.post("/forecasts", response_model=_Documents)
def forecast(call: Call, body: wire.Forecast) -> Response:
    """Where each job would go now, after those before it. Needs the placement plugin."""
    found = call.service.hosting.forecast(
        bundles(call, body), listing=body.listing, strategy=body.strategy, runtime=body.runtime
    )
    return reply(Any, found)


@router.get("/history", response_model=_Documents)
def placement_history(
    call: Call,
    decision: Annotated[str | None, Query(description="Its id, or its job's: in full.")] = None,
    runtime: str | None = None,
    before: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    with_forecasts: bool = False,
) -> Response:
    """Placement decisions, newest first. Needs the placement plugin."""
    found = call.reader.history(
        decision, runtime=runtime, before=before, limit=limit, with_forecasts=with_forecasts
    )
    return reply(Any, found)


# The installation


@router.get("/plugins", response_model=list[PluginInfo])
def list_plugins(call: Call) -> Response:
    return reply(list[PluginInfo], call.reader.plugins())


@router.get("/schemas/{of}", response_model=dict[str, Any])
def get_schema(call: Call, of: Literal["job", "config"]) -> Response:
    return reply(Any, call.reader.schema(of))


@router.get("/doctor", response_model=list[wire.CheckResult], dependencies=ADMIN)
def doctor(call: Call) -> Response:
    checks = [wire.CheckResult(*check) for check in call.reader.doctor()]
    return reply(list[wire.CheckResult], checks)


@router.post("/verbs/{name}", response_model=Any)
def call_verb(call: Call, name: str, arguments: dict[str, Any]) -> Response:
    """Run a plugin's verb, which says who may. The body has its arguments."""
    verbs = {p.name: p for p in call.service.hosting.plugin_classes() if issubclass(p, Verb)}
    if name not in verbs:
        raise NotFoundError(f"no verb named {name[:60]!r} is installed on the server")
    check_verb(call.submitter(), verbs[name])
    if verbs[name].access == "owner":
        if not isinstance(arguments.get("job"), str):
            raise InputError("is required; give a job's id or name", field="job")
        arguments["job"] = call.enter(arguments["job"], "do this").id
    return reply(Any, call.screened(call.token.user).call(name, **arguments))


# Tokens


@router.get("/tokens", response_model=list[Token], dependencies=ADMIN)
def list_tokens(call: Call) -> Response:
    return reply(list[Token], call.service.tokens.all())


@router.post("/tokens", response_model=wire.CreatedToken, status_code=201, dependencies=ADMIN)
def create_token(call: Call, body: wire.NewToken) -> Response:
    """The only time that its `secret` is shown."""
    service = call.service
    token, secret = service.tokens.create(**dict(body), check_account=service.hosting.check_account)
    _log.info("%s created token %s for %s (%s)", call.token.user, token.id, token.user, token.role)
    return reply(wire.CreatedToken, wire.CreatedToken(token, secret), 201)


@router.delete("/tokens/{name}", response_model=list[Token], dependencies=ADMIN)
def revoke_tokens(call: Call, name: str) -> Response:
    """The token with that id, else all of the user with that name."""
    revoked = call.service.tokens.revoke(name)
    for token in revoked:
        _log.info("%s revoked token %s of %s", call.token.user, token.id, token.user)
    return reply(list[Token], revoked)
