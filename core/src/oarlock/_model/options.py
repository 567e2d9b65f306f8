"""The base of every table that people write, its field types, and its error messages."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import ErrorDetails

from oarlock._model.duration import format_duration, parse_duration
from oarlock._model.errors import InputError, quote, suggest
from oarlock._model.quantity import format_milli, parse_quantity
from oarlock._model.text import as_text, field_path


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise InputError(f"expected a whole number, found {as_text(value)}")
    return value


def _size(value: object) -> int:
    size = parse_quantity(value)
    if size < 1:
        raise InputError(f"{quote(value)} is less than a byte; write a size like 100Mi")
    return int(size)


_SCALAR = WithJsonSchema({"type": ["string", "number"]})
Text = Annotated[
    str, BeforeValidator(as_text), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
"""A field of an `Options` model for text. A number or a boolean is kept as it was typed."""
Integer = Annotated[int, BeforeValidator(_not_boolean)]
"""A field of an `Options` model for a whole number. It refuses `true` and `false`."""
Duration = Annotated[
    float, BeforeValidator(parse_duration), PlainSerializer(format_duration), _SCALAR
]
"""A field of an `Options` model that reads `90` or `"1h30m"`, and holds seconds."""
Size = Annotated[
    int,
    BeforeValidator(_size),
    PlainSerializer(lambda size: format_milli(size * 1000, size=True)),
    _SCALAR,
]
"""A field of an `Options` model that reads `4096` or `"100Mi"`, and holds bytes."""


class UnknownKeyError(InputError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key; {hint}", field=field_path([key]))
        self.key = key


class Options(BaseModel):
    """A frozen pydantic model that refuses an unknown key and suggests the nearest one."""

    # Built on first use, so a model that a command does not need costs it nothing.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if cls.model_config.get("extra") == "forbid":
            known = _keys_of(cls)
            for key in data:
                if key not in known:
                    raise UnknownKeyError(key, suggest(str(key), known, "keys"))
        if None in data.values():  # as YAML reads a table whose entries are all commented out
            empty = _containers_of(cls)
            return {key: item for key, item in data.items() if item is not None or key not in empty}
        return data


@cache
def _keys_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


@cache
def _containers_of(model: type[BaseModel]) -> frozenset[str]:
    """The keys that are an empty table or list by default."""
    fields = model.model_fields.items()
    return frozenset(f.alias or name for name, f in fields if f.default_factory or f.default == ())


_Model = TypeVar("_Model", bound=BaseModel)
_MAX_ERRORS = 5


def parse_options(model: type[_Model], data: object, field: str = "") -> _Model:
    """Validate `data`, which stands at `field` of its file, or raise an `InputError`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first, *rest = (_explain(details, field) for details in error.errors()[:_MAX_ERRORS])
        message = "\n  also ".join([first.message, *map(str, rest)])
        raise InputError(message, field=first.field) from None


def _explain(details: ErrorDetails, prefix: str) -> InputError:
    path = [prefix, field_path(part for part in details["loc"] if part != "[key]")]
    context: Mapping[str, Any] = details.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, InputError):
        path.append(cause.field)
        message = cause.message
    elif cause is not None:
        message = str(cause)
    elif details["type"] == "missing":
        message = "is required; add it"
    elif details["type"] in ("model_type", "dict_type"):
        message = f"expected a table of keys and values, found {quote(details['input'])}"
    elif details["type"] in ("tuple_type", "list_type"):
        message = f"expected a list, found {quote(details['input'])}"
    else:
        message = f"{details['msg'].removeprefix('Input ')}; found {quote(details['input'])}"
    return InputError(message, field=".".join(filter(None, path)))
