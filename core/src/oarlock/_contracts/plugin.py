"""What every class that a plugin registers has in common."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

from pydantic import BaseModel

from oarlock._model.options import Options

ANY_RUNTIME = "*"

ListenerType: TypeAlias = Literal["job", "task", "queue"]
"""What a listener is told about: jobs, their replicas (`task`), or queues."""
Listener: TypeAlias = Callable[[str], None]
"""Takes a job's id or a queue's name. It only says where to look, and never blocks."""


class Check(NamedTuple):
    """One line of `oarlock doctor`."""

    name: str
    ok: bool
    detail: str


class Submitter(Protocol):
    """Someone who sends a job to a server, as `Plugin.check_grants` sees them.

    `runtime_type` is where the job will run. `server_options` are the server's own.
    A `field` is a dotted path inside the table that is being checked.
    """

    runtime_type: str
    server_options: Any

    def has(self, grant: str) -> bool:
        """Whether their token has the grant. An administrator's has all."""

    def require(self, grant: str, field: str, why: str = "", *, narrower: str = "") -> None:
        """Refuse the job unless they have `grant` or the `narrower` one. An empty grant allows all.

        The message reads "`why`, so it needs the grant ...".
        """

    def require_keys(self, keys: Iterable[str], field: str) -> None:
        """Refuse labels or annotations with these keys, if the job's own would be refused."""


class Plugin:
    """A named implementation and the models of its options.

    `options_model` validates its table in the configuration; the result is `self.options`.
    `job_options_model` validates a job file's `[options.NAME]`, and `role_options_model` its
    `[roles.ROLE.options.NAME]`. Constructors do no I/O, and methods may be called from
    several threads, though for one job only from one at a time.
    """

    name: ClassVar[str]
    options_model: ClassVar[type[BaseModel]] = Options
    job_options_model: ClassVar[type[BaseModel]] = Options
    role_options_model: ClassVar[type[BaseModel]] = Options
    option_grants: ClassVar[Mapping[str, str]] = {}
    """The grant that a server's user needs to set each job or role option; "" is none.

    An option that is not listed needs the grant `options.NAME`. So do all options of a subclass
    with another name, unless it sets this itself.
    """
    grants: ClassVar[Collection[str]] = ()
    """The names of the plugin's own grants, so that `token create` accepts them."""

    def __init__(self, options: BaseModel | None = None) -> None:
        self.options: Any = self.options_model() if options is None else options

    @classmethod
    def check_grants(cls, table: Mapping[str, Any], submitter: Submitter) -> None:
        """Refuse job or role options that are beyond the submitter's grants.

        A server calls it for each such table, after validation and before the job is stored.
        The default applies `option_grants`. Override it where a grant depends on the value.
        """
        for key, value in table.items():
            if key not in cls.option_grants or value not in (None, {}, [], ()):
                submitter.require(cls.option_grants.get(key, f"options.{cls.name}"), key)
