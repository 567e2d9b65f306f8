"""`[options.notify]`. No error quotes a value that could be an address."""

import re
from difflib import get_close_matches
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, SecretStr, WithJsonSchema, model_validator

from oarlock import Duration, InputError, Options

Kind = Literal["failed", "succeeded", "started", "restarted", "stalled"]
_KINDS = get_args(Kind)


def _items(value: object, noun: str) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise InputError(f"expected a list, with each {noun} in quotes")
    for number, item in enumerate(items, 1):
        if not isinstance(item, str):
            raise InputError(f"{noun} {number} is not text; put it in quotes")
    return [item.strip() for item in items]


def _kinds(value: object) -> list[str]:
    words = [word.lower() for word in _items(value, "event")]
    for number, word in enumerate(words, 1):
        if word not in _KINDS:
            named = repr(word) if re.fullmatch(r"[a-z, -]{1,20}", word) else f"event {number}"
            close = "".join(f"did you mean {k!r}? " for k in get_close_matches(word, _KINDS, n=1))
            raise InputError(f"{named} is unknown; {close}(events: {', '.join(_KINDS)})")
    return words


def _urls(value: object) -> list[str]:
    urls = _items(value, "address")
    for number, url in enumerate(urls, 1):
        if not re.match(r"\w+://", url):
            raise InputError(f"address {number} does not begin with a service, such as slack://")
        if re.search(r"[\s,]\w+://", url):
            raise InputError(f"address {number} holds several; give each its own quotes")
        if not url.isprintable():
            raise InputError(f"address {number} holds a line break or a control character")
    return urls


def _one_or_list(item: dict[str, object]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}]})


Kinds = Annotated[tuple[Kind, ...], BeforeValidator(_kinds), _one_or_list({"enum": [*_KINDS]})]
Urls = Annotated[tuple[SecretStr, ...], BeforeValidator(_urls), _one_or_list({"type": "string"})]


class _Discreet(Options):
    model_config = ConfigDict(hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_stray_addresses(cls, data: object) -> object:
        for key, value in data.items() if isinstance(data, dict) else ():
            if key in ("urls", "url") and "urls" not in cls.model_fields:
                message = "addresses are secrets, and come from the configuration alone"
                raise InputError(f"{message}; a job may only set `on`", field=key)
            if ":/" in str(key):
                raise InputError('an address stands as a key; write urls = ["..."]')
            if key in ("retry_for", "quiet_time") and ":/" in str(value):
                raise InputError("expected a duration, found an address", field=key)
        return data


class NotifyOptions(_Discreet):
    """Messages about jobs."""

    urls: Urls = Field(
        default=(),
        description="Where to send messages, as addresses for the Apprise library. They are "
        "secrets.",
    )
    on: Kinds = Field(
        default=("failed", "succeeded"), description="The events to send a message about."
    )
    retry_for: Duration = Field(
        default=600.0, description="How long a message that could not be sent is retried."
    )
    quiet_time: Duration = Field(
        default=3.0, description="How long the summary of a sweep waits for more of its jobs."
    )


class JobOptions(_Discreet):
    """Messages about this job."""

    on: Kinds | None = Field(
        default=None,
        description="The events to send a message about. Default: the configuration's.",
    )
