"""What every class that a plugin registers has in common."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel

from oarlock._model.options import Options

ANY_RUNTIME = "*"

ListenerType: TypeAlias = Literal["job", "task", "queue"]
Listener: TypeAlias = Callable[[str], None]
"""Takes a job's id or a queue's name. It only says where to look, and never blocks."""


class Check(NamedTuple):
    """One line of `oarlock doctor`."""

    name: str
    ok: bool
    detail: str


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

    def __init__(self, options: BaseModel | None = None) -> None:
        self.options: Any = self.options_model() if options is None else options
