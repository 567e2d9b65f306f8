"""An extender's replies, read as leniently as Go reads them for Volcano.

Keys match in any case, null leaves the default, and what follows the first value is ignored.
An extender that relies on any of that would otherwise seem to permit what it refuses.
"""

import json
from typing import TypeVar

import msgspec
from msgspec import Struct

_Reply = TypeVar("_Reply")


class _Folded(Struct, rename=str.lower):
    pass


class Vote(_Folded):
    status: int = 0


class Ready(_Folded):
    status: bool = False


class Overused(_Folded):
    overused: bool = False


class NodeStatus(_Folded):
    Code: int = 0
    Reason: str = ""


class Predicate(_Folded):
    status: str | list[NodeStatus] = ""
    code: int = 0
    errorMessage: str = ""


class Prioritize(_Folded):
    nodeScore: dict[str, float | None] | None = None
    errorMessage: str = ""


class Victim(_Folded):
    UID: str = ""


class Eviction(_Folded):
    status: int = 0
    victims: list[Victim] = []


def read_reply(content: bytes, shape: type[_Reply]) -> _Reply:
    """Raises `ValueError` if Volcano could not read it either."""
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    try:
        value, _ = decoder.raw_decode(content.decode(errors="replace").lstrip())
        return msgspec.convert(_fold(value), shape)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None


def _fold(value: object) -> object:
    """Tables under a key are left as they are: their keys are the names of nodes."""
    if not isinstance(value, dict):
        return {} if value is None else value
    return {
        key.lower(): [*map(_fold, given)] if isinstance(given, list) else given
        for key, given in value.items()
        if given is not None
    }


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
