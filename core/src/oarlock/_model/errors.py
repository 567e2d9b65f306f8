"""The errors that Oarlock reports to people, and the words that go in them."""

from collections.abc import Iterable


class OarlockError(Exception):
    """An operation failed. The message is complete, so it is shown without a traceback."""


class InputError(OarlockError, ValueError):
    """The request is wrong, and nothing was stored. Trying again will not help."""

    def __init__(self, message: str, *, field: str = "", source: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.source = source

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.field, self.message) if part)


class NotFoundError(InputError):
    """No job, queue or other object has that name."""


class WrongRuntimeError(InputError):
    """The job is sound, but needs another kind of runtime."""


class UnavailableError(OarlockError):
    """Not now: the host keeps the job as it is, shows this message and tries again."""


def suggest(word: str, choices: Iterable[str], noun: str = "choices") -> str:
    """End a refusal with the nearest valid word, if there is one, and the valid ones."""
    from difflib import get_close_matches

    known = sorted(choices)
    close = get_close_matches(word[:100].lower(), known, n=1)
    listed = f"{noun}: {', '.join(known) or 'none'}"
    return f"did you mean {close[0]!r}? ({listed})" if close else listed


def describe(error: BaseException) -> str:
    """One line for an exception that may come from anyone's code."""
    return str(error) if isinstance(error, OarlockError) else f"{type(error).__name__}: {error}"


def quote(value: object) -> str:
    """A value as a message shows it: escaped, and short."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
