"""Replicas with their addresses, and the runtime-neutral pod that runs each one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from oarlock._model.attempt import Job
from oarlock._model.resources import Resources
from oarlock._model.spec import RoleSpec


class Address(NamedTuple):
    """Where a runtime will put a replica: a host that its peers can reach, and its ports."""

    host: str
    ports: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Replica:
    """A member of the gang. `rank` counts replicas through the roles, in declared order.

    `host` may be a placeholder that the runtime fills in later: pass it on, but never look it up
    or take it apart. `peers` is the whole gang by role, this replica included.
    """

    role: str
    index: int
    rank: int
    host: str
    ports: Mapping[str, int]
    job: Job = field(repr=False)
    if TYPE_CHECKING:
        peers: "Peers" = field(default_factory=dict)
    else:  # not a field, since it holds this replica, and `asdict` would never end
        peers: InitVar["Peers"] = MappingProxyType({})

    def __post_init__(self, *peers: "Peers") -> None:
        object.__setattr__(self, "peers", *peers)

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    @property
    def spec(self) -> RoleSpec:
        return self.job.spec.roles[self.role]

    @property
    def secret(self) -> str:
        """Stands for a random secret that this attempt's replicas share.

        Use it in variables and files. It is replaced only as the replica starts, so the secret
        never shows in a dry run or a pod's manifest. Commands are public, and may not hold it.
        """
        return self.job.placeholder("secret")

    def file(self, name: str) -> str:
        """Stands for the path of one of the files from `ReplicatedJob.replica_files`.

        The path may hold spaces or quotes, so in shell code write `"$OARLOCK_FILES_DIR/NAME"`.
        """
        return f"{self.job.placeholder('files')}/{name}"

    def address(self, port: str | None = None) -> str:
        """`host:number` of the named port, by default the first."""
        return f"{self.host}:{self.ports[port or next(iter(self.ports))]}"


Peers: TypeAlias = Mapping[str, Sequence[Replica]]
"""The whole gang by role. A declared role that the job leaves out has no replicas."""


class Endpoint(NamedTuple):
    """A port that must accept connections before a replica starts."""

    replica: str
    host: str
    port: int


@dataclass(frozen=True, kw_only=True)
class Pod:
    """What a runtime starts for one replica.

    `env` overrides an inherited environment; `default_env` only fills its gaps.
    An empty `command` means the image's own. `node`, if set, is where it must run.
    In a job with `expand`, `written_command` and `written_env` are the command and the job's own
    variables before $(NAME) was replaced, for a runtime that has further variables to fill in.
    `sitecustomize` is a module of that name, for the front of the replica's PYTHONPATH. A runtime
    that provides it sets OARLOCK_STARTUP_DIR to its folder, and OARLOCK_REPORT_FILE to the file
    that `read_report` returns.
    `files` has the text of small files by name, for a folder that only the replica's user can
    read. One that starts with `#!` is executable.
    `grace_period`, if set, replaces the job's.
    Any text may hold placeholders (see `Job.placeholder`), which the runtime must `fill`.
    """

    role: str
    index: int
    command: tuple[str, ...]
    env: Mapping[str, str]
    default_env: Mapping[str, str] = field(default_factory=dict)
    written_command: tuple[str, ...] = ()
    written_env: Mapping[str, str] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)
    image: str | None = None
    ports: Mapping[str, int] = field(default_factory=dict)
    wait_for: tuple[Endpoint, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    scheduler_name: str | None = None
    node: str | None = None
    owner_references: tuple[Mapping[str, Any], ...] = ()
    sitecustomize: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    grace_period: float | None = None

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"

    def mentions(self, placeholder: str) -> bool:
        """Whether its command, a variable or a file holds the placeholder."""
        tables = (self.env, self.default_env, self.files)
        texts = (*self.command, *(text for table in tables for text in table.values()))
        return any(placeholder in text for text in texts)

    def fill(self, values: Mapping[str, str]) -> "Pod":
        """A copy in which each placeholder, a key of `values`, is replaced by its value."""
        pattern = re.compile("|".join(map(re.escape, values)))

        def filled(text: str) -> str:
            return pattern.sub(lambda match: values[match[0]], text) if values else text

        tables: dict[str, Any] = {
            key: {name: filled(text) for name, text in getattr(self, key).items()}
            for key in ("env", "default_env", "written_env", "files")
        }
        return replace(
            self,
            command=tuple(map(filled, self.command)),
            written_command=tuple(map(filled, self.written_command)),
            sitecustomize=filled(self.sitecustomize),
            wait_for=tuple(end._replace(host=filled(end.host)) for end in self.wait_for),
            **tables,
        )

    def append_owner_reference(self, owner: Mapping[str, Any]) -> "Pod":
        """A copy that also has this owner, unless it has it already."""
        keys = ("apiVersion", "kind", "uid")
        if any(all(old.get(k) == owner.get(k) for k in keys) for old in self.owner_references):
            return self
        return replace(self, owner_references=(*self.owner_references, owner))
