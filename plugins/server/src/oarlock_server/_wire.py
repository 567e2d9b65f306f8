"""The bodies of requests and replies, shared by both ends."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, SkipValidation, TypeAdapter

from oarlock import (
    Event,
    Integer,
    JobInfo,
    JobSpec,
    LogChunk,
    NodeQuota,
    Options,
    Resources,
    Text,
)
from oarlock_server._tokens import RoleName, Token

PREFIX = "/api/v1"
WARNINGS = "oarlock-warnings"
MAX_JOBS = 1000
DIGEST = r"^[0-9a-f]{64}$"


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


# Requests


class _Body(Options):
    model_config = ConfigDict(defer_build=False)  # FastAPI warns of a model that is not built


class JobEntry(_Body):
    # Checked by the host, whose errors name the job file's own keys.
    spec: SkipValidation[JobSpec]
    snapshot: Annotated[str, Field(pattern=DIGEST)] | None = Field(
        default=None, description="The SHA-256 of an upload: the job's working directory."
    )
    source: Annotated[Text, Field(max_length=4096)] | None = Field(
        default=None, description="What messages call the job. Default, among several: jobs.N."
    )
    git_commit: Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")] | None = None


class Jobs(_Body):
    jobs: Annotated[list[JobEntry], Field(min_length=1, max_length=MAX_JOBS)]
    runtime: Text | None = Field(default=None, description="As the flag --runtime.")


class Checks(Jobs):
    any_runtime: bool = Field(
        default=False, description="Only warn of a job that needs another kind of runtime."
    )


class Reruns(_Body):
    jobs: Annotated[list[Text], Field(min_length=1, max_length=100_000)]
    resume: bool = Field(default=False, description="Keep each job's output folder.")
    overrides: dict[str, Any] = Field(default_factory=dict, description="As for `Client.rerun`.")
    snapshot: Annotated[str, Field(pattern=DIGEST)] | None = Field(
        default=None, description="The SHA-256 of an upload, if `overrides` has `snapshot`."
    )
    git_commit: Annotated[str, Field(pattern=r"^[0-9a-f]{7,64}$")] | None = None


class Forecast(Jobs):
    listing: list[dict[str, Any]] | None = Field(default=None, description="Nodes and pods.")
    strategy: Text | None = None


class JobChange(_Body):
    priority: Text | None = None
    queue: Text | None = None
    labels: dict[Text, Text | None] = Field(default_factory=dict, description="null removes one.")
    annotations: dict[Text, Text | None] = Field(default_factory=dict)


class Stop(_Body):
    force: bool = Field(default=False, description="Kill, with no grace period.")
    abandon: bool = Field(default=False, description="Give up on a cluster that is gone.")


class Scale(_Body):
    replicas: Integer | None = Field(description="null hands the job back to the autoscaler.")


class QueueChange(_Body):
    max: dict[Text, Text | None] = Field(default_factory=dict, description="null removes a limit.")
    min: dict[Text, Text | None] = Field(default_factory=dict)
    weight: Integer = 1
    preemption: bool = False
    max_per_user: dict[Text, Text | None] = Field(default_factory=dict)
    max_priority: Text | None = Field(default=None, description="null removes the limit.")
    private: bool = False


class NewQueue(QueueChange):
    name: Text
    runtime: Text | None = None


class NewToken(_Body):
    user: Text
    role: RoleName = "user"
    queues: tuple[Text, ...] = ()
    grants: tuple[Text, ...] = ()
    account: Text | None = Field(default=None, description="The Unix account of its local jobs.")
    expires: Text | None = Field(default=None, description="A duration from now, such as 30d.")


# Replies


@dataclass(frozen=True)
class JobPage:
    """`next` is the `before` of the next page, if there is one."""

    jobs: list[JobInfo]
    next: str | None = None


@dataclass(frozen=True)
class CheckedJob:
    spec: dict[str, Any]
    manifests: list[dict[str, Any]]
    snapshot_limit: int


@dataclass(frozen=True)
class Folders:
    """Folders on the server that hold what a job wrote."""

    outputs: list[str]


@dataclass(frozen=True)
class RuntimeInfo:
    name: str
    type: str
    default: bool


@dataclass(frozen=True)
class Nodes:
    """`unusable` ones have a `problem`, and are in neither sum."""

    nodes: tuple[NodeQuota, ...]
    unusable: tuple[NodeQuota, ...]
    total: Resources
    idle: Resources


@dataclass(frozen=True)
class CheckResult:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class CreatedToken:
    token: Token
    secret: str


@dataclass(frozen=True, kw_only=True)
class LogText:
    """Bytes `start` to `end` of a log. `data` has them in base64 if `text` is not exact."""

    text: str
    data: str | None = None
    start: int
    end: int
    has_next_page: bool
    truncated: bool


def encode_bytes(data: bytes) -> dict[str, Any]:
    try:
        return {"text": data.decode()}
    except UnicodeDecodeError:
        return {"text": data.decode(errors="replace"), "data": base64.b64encode(data).decode()}


def decode_bytes(keys: Mapping[str, Any]) -> bytes:
    text: str = keys["text"]
    return base64.b64decode(keys["data"]) if keys.get("data") else text.encode()


def encode_item(item: LogChunk | Event) -> dict[str, Any]:
    if isinstance(item, Event):
        return {"event": vars(item)}
    where = {"replica": item.replica, "attempt": item.attempt, "dropped": item.dropped}
    return where | encode_bytes(item.data)


def decode_item(keys: Mapping[str, Any]) -> LogChunk | Event | None:
    """None for a kind of item that a later server has added."""
    if "event" in keys:
        event: Event = adapter(Event).validate_python(keys["event"])
        return event
    if "text" not in keys:
        return None
    where = {key: keys[key] for key in ("replica", "attempt", "dropped")}
    return LogChunk(data=decode_bytes(keys), **where)
