"""Values as the text that people wrote, or as JSON's types."""

import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import Any, Self

from oarlock._model.errors import InputError, quote
from oarlock._model.resources import Resources


class WrittenFloat(float):
    """A float that prints as it was typed, so `3.10` and `1e-4` reach a program unchanged."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text.replace("_", "")
        return number

    def __repr__(self) -> str:
        return self.text


def as_text(value: object) -> str:
    """A scalar as the string that its author meant."""
    if type(value) is str and value.isascii() and "\0" not in value:  # nearly all of them
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if not isinstance(value, str | int | float):
        found = "nothing" if value is None else quote(value)
        raise InputError(f'expected text, found {found}; write "" for an empty value')
    text = str(value)
    if "\0" in text:
        raise InputError("holds a NUL character, which no program can receive; remove it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{quote(text)} is not valid UTF-8; rename or retype it") from None
    return text


def field_path(parts: Iterable[object]) -> str:
    """Keys as a dotted path, with odd ones quoted."""
    texts = (str(part) for part in parts)
    return ".".join(t if t.isprintable() and 0 < len(t) <= 80 else quote(t) for t in texts)


def plain(value: Any) -> Any:
    """The value in JSON's types."""
    if isinstance(value, Resources):
        return value.quantities()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {
            field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value
