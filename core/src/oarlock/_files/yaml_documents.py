"""YAML, built from the parser's events.

PyYAML's loader lets a repeated key win silently, expands aliases without bound, and reads
`no`, `010` and `1:30` as things that nobody meant. Here such scalars stay text.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from oarlock._files.limits import MAX_DEPTH, MAX_EXPANDED, too_deep
from oarlock._model.errors import InputError
from oarlock._model.text import WrittenFloat, as_text, field_path

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FLOAT = re.compile(r"[+-]?(?:[0-9]++\.[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}


def load_all(text: str) -> list[Any]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        return _Builder(yaml.parse(text, Loader=loader)).documents()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # libyaml reads ahead, and has its own limit
            raise too_deep() from None
        line = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0

    def documents(self) -> list[Any]:
        return [
            self._value(next(self._events), ())
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_EXPANDED:
            raise InputError("its aliases expand past the limit of 2 MiB; use fewer")

    def _value(self, event: Any, path: tuple[object, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise too_deep()
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"*{event.anchor} has no complete anchor &{event.anchor} before it"
                raise InputError(message, field=field_path(path))
            value, size = self._anchors[event.anchor]
            self._grow(size)
            return value
        if event.tag and event.tag not in _TAGS:
            raise InputError(f"the tag {event.tag} is not read; remove it", field=field_path(path))
        before = self._size
        self._grow(1)
        if isinstance(event, yaml.ScalarEvent):
            self._grow(len(event.value))
            value = _scalar(event.value) if event.implicit[0] else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, n)) for n, item in enumerate(self._children())]
        else:
            value = self._table(path)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _table(self, path: tuple[object, ...]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._children():
            line = event.start_mark.line + 1
            name = self._value(event, (*path, "?"))
            if name is None or isinstance(name, dict | list):
                raise InputError(f"the key at line {line} is not text", field=field_path(path))
            key = as_text(name)
            here = (*path, key)
            if key in own or (key == "<<" and merged):
                message = f"is a repeated key (again at line {line}); keep one"
                raise InputError(message, field=field_path(here))
            value = self._value(next(self._events), here)
            if key != "<<":
                own[key] = value
                continue
            for table in value if isinstance(value, list) else [value]:
                if not isinstance(table, dict):
                    raise InputError("only tables can be merged", field=field_path(here))
                merged |= {k: v for k, v in table.items() if k not in merged}
        return merged | own


def _scalar(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return WrittenFloat(text) if _FLOAT.fullmatch(text) else text
