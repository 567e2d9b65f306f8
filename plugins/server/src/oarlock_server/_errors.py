"""Errors as they cross the wire, in both directions."""

from dataclasses import dataclass

from oarlock import InputError, NotFoundError, OarlockError, UnavailableError


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`field` is a parameter, or a dotted path in the body or the job. `source` is its file."""

    code: str
    message: str
    field: str = ""
    source: str = ""


@dataclass(frozen=True)
class ErrorReply:
    error: Problem


class RefusedError(InputError):
    """The server's own refusal, with its status."""

    def __init__(self, status: int, message: str, *, field: str = "") -> None:
        super().__init__(message, field=field)
        self.status = status


CODES = {
    400: "invalid",
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    421: "unknown_host",
    500: "internal",
    503: "unavailable",
}


def to_problem(error: OarlockError) -> tuple[int, Problem]:
    if not isinstance(error, InputError):
        status = 503 if isinstance(error, UnavailableError) else 409
        return status, Problem(code=CODES[status], message=str(error))
    status = 404 if isinstance(error, NotFoundError) else 400
    status = error.status if isinstance(error, RefusedError) else status
    code = CODES.get(status, "invalid")
    return status, Problem(code=code, message=error.message, field=error.field, source=error.source)


def from_problem(problem: Problem) -> OarlockError:
    kind = NotFoundError if problem.code == "not_found" else InputError
    error = kind(problem.message, field=problem.field, source=problem.source)
    if problem.code in ("invalid", "not_found", "too_large"):
        return error
    return (UnavailableError if problem.code == "unavailable" else OarlockError)(str(error))
