"""Says in words what a key of a pydantic model accepts, and writes its default as in TOML."""

import json
import re
from collections.abc import Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from oarlock import Duration, Resources, Size
from oarlock._model.duration import format_duration
from oarlock._model.quantity import format_milli
from tools.reference.markdown import either

_PLAIN = {
    str: "text",
    SecretStr: "text",
    int: "whole number",
    float: "number",
    bool: "true or false",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def kind(annotation: Any) -> str:
    base, notes = _unwrapped(annotation)
    if _is(Duration, notes):
        return "duration" + _bounds(notes, "s")
    if _is(Size, notes):
        return "size"
    origin, arguments = get_origin(base), get_args(base)
    if origin in (Union, UnionType):
        return either(dict.fromkeys(kind(one) for one in arguments if one is not NoneType))
    if origin is Literal:
        return either(f"`{one}`" for one in arguments)
    if origin in (tuple, list, frozenset):
        return "list of " + re.sub("^(table|whole number)", r"\1s", kind(arguments[0]))
    if isinstance(base, type) and issubclass(base, Resources):
        return "resources"
    if origin is dict or any(models_in(base)):
        return "table"
    if base not in _PLAIN:
        raise SystemExit(f"{__file__} has no words for the type {base}; add them")
    return _PLAIN[base] + _bounds(notes)


def default(annotation: Any, field: FieldInfo) -> str:
    """Empty if the key is unset, or an empty table or list, by default."""
    if field.is_required():
        return "required"
    factory: Any = field.default_factory
    value = factory() if factory else field.default
    if value in (None, "", ()) or isinstance(value, BaseModel):
        return ""
    if isinstance(value, Mapping | Resources) and not value:
        return ""
    if kind(annotation).startswith("duration"):
        value = format_duration(value)
    elif kind(annotation) == "size":
        value = format_milli(value * 1000, size=True)
    return f"`{json.dumps(value)}`"


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The models that a key's value is made of."""
    base, _ = _unwrapped(annotation)
    if isinstance(base, type) and issubclass(base, BaseModel):
        yield base
    for argument in get_args(base):
        yield from models_in(argument)


def _unwrapped(annotation: Any) -> tuple[Any, list[Any]]:
    """A type without `Annotated` and `| None`, and what it was annotated with."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, notes = _unwrapped(arguments[0])
        for note in arguments[1:]:
            notes += note.metadata if isinstance(note, FieldInfo) else [note]
        return base, notes
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        return _unwrapped(arguments[0])
    return annotation, []


def _is(alias: Any, notes: list[Any]) -> bool:
    return get_args(alias)[1] in notes


def _bounds(notes: list[Any], unit: str = "") -> str:
    found = {key: getattr(note, key) for key in _BOUNDS for note in notes if hasattr(note, key)}
    text = {key: f"{int(n) if n == int(n) else n:,}{unit}" for key, n in found.items()}
    if text.keys() == {"ge", "le"}:
        return f", {text['ge']} to {text['le']}"
    return "".join(f", {_BOUNDS[key]} {number}" for key, number in text.items())
