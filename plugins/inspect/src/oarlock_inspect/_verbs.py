"""What the commands ask of the home or its server. Every command imports this."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, Field

from oarlock import Options, Text, Verb, VerbContext

_Size = tuple[Annotated[int, Field(ge=0, le=65535)], Annotated[int, Field(ge=0, le=65535)]]
_Count = Annotated[int, Field(ge=0)]


class _StackArguments(Options):
    job: Text
    attempt: Annotated[int, Field(ge=1)] | None = None


class _JobArguments(Options):
    job: Text


class _SessionArguments(Options):
    job: Text
    session: Annotated[str, Field(min_length=16, max_length=64)]


class _OpenArguments(_SessionArguments):
    kind: Literal["command", "input", "debugger"] = "command"
    replica: Text | None = None
    rank: _Count | None = None
    command: tuple[str, ...] = ()
    terminal: _Size | None = None
    term: Text = ""


class _ReadArguments(_SessionArguments):
    start: _Count = 0


class _WriteArguments(_SessionArguments):
    number: _Count = 0
    data: Base64Bytes = b""
    terminal: _Size | None = None
    end: bool = False


class Stack(Verb):
    name, access = "stack", "owner"
    arguments_model = _StackArguments

    def run(self, context: VerbContext, arguments: _StackArguments) -> object:
        from oarlock_inspect import _looking

        return _looking.stacks(context, arguments.job, arguments.attempt)


class Top(Verb):
    name, access = "top", "read"
    arguments_model = _JobArguments

    def run(self, context: VerbContext, arguments: _JobArguments) -> object:
        from oarlock_inspect import _looking

        return _looking.usage(context, arguments.job)


class UsageHistory(Verb):
    """`times`, and under `cpu`, `memory`, `gpu` and `gpu_memory` each name's values at them."""

    name, access = "usage-history", "read"
    arguments_model = _JobArguments

    def run(self, context: VerbContext, arguments: _JobArguments) -> object:
        from oarlock_inspect import _history

        return _history.columns(_history.read(context.attempt(arguments.job)[1]))


class Stalls(Verb):
    """The numbers of the attempts whose stacks were kept."""

    name, access = "stalls", "read"
    arguments_model = _JobArguments

    def run(self, context: VerbContext, arguments: _JobArguments) -> object:
        from oarlock_inspect import _reports

        return _reports.stalls(context.attempt(arguments.job)[1])


class Open(Verb):
    name, access = "exec-open", "owner"
    arguments_model = _OpenArguments

    def run(self, context: VerbContext, arguments: _OpenArguments) -> object:
        from oarlock_inspect import _looking

        return {"name": _looking.enter(context, **dict(arguments))}


class Read(Verb):
    name, access = "exec-read", "owner"
    arguments_model = _ReadArguments

    def run(self, context: VerbContext, arguments: _ReadArguments) -> object:
        import base64

        pieces, code = _session(context, arguments).read(arguments.start)
        output = [(stream, base64.b64encode(data).decode()) for stream, data in pieces]
        return {"output": output, "exit_code": code}


class Write(Verb):
    name, access = "exec-write", "owner"
    arguments_model = _WriteArguments

    def run(self, context: VerbContext, arguments: _WriteArguments) -> object:
        session = _session(context, arguments)
        return session.write(arguments.number, arguments.data, arguments.terminal, arguments.end)


class Close(Verb):
    name, access = "exec-close", "owner"
    arguments_model = _SessionArguments

    def run(self, context: VerbContext, arguments: _SessionArguments) -> object:
        return _session(context, arguments).close()


def _session(context: VerbContext, arguments: _SessionArguments) -> Any:
    from oarlock_inspect import _sessions

    return _sessions.find(arguments.session, context.user, arguments.job)


VERBS = (Stack, Top, UsageHistory, Stalls, Open, Read, Write, Close)
