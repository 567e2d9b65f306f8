"""A manifest's tables, read so that errors name their field and nothing unread goes unnoticed."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from oarlock import InputError

Warn = Callable[[str], None]

# Kubernetes reads YAML 1.1, and Oarlock's reader leaves these words as text.
BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "y"), True),
    **dict.fromkeys(("false", "no", "off", "n"), False),
}
_UNEXPANDED = re.compile(r"\$[({]?[A-Za-z_]|\{\{")


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def wrong(value: object, expected: str, field: str) -> InputError:
    if isinstance(value, str) and _UNEXPANDED.search(value):
        message = f"{shown(value)} is an unexpanded variable, where {expected} belongs"
        return InputError(f"{message}; fill it in first, as with envsubst", field=field)
    return InputError(f"expected {expected}, found {shown(value)}", field=field)


def as_text(value: object, field: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | int | float):
        raise wrong(value, "text", field)
    return str(value)


class Fields:
    """Each getter takes its key out, so that what remains can be passed on or warned about."""

    def __init__(self, table: object, path: str) -> None:
        if not isinstance(table, dict | None):
            raise wrong(table, "a table of keys and values", path)
        self.path = path
        self.rest: dict[str, Any] = dict(table or {})
        self._children: list[Fields] = []

    def __contains__(self, key: str) -> bool:
        return self.rest.get(key) is not None

    def at(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str) -> Any:
        return self.rest.pop(key, None)

    def discard(self, *keys: str) -> None:
        for key in keys:
            self.take(key)

    def table(self, key: str) -> "Fields":
        self._children.append(Fields(self.take(key), self.at(key)))
        return self._children[-1]

    def items(self, key: str) -> list[Any]:
        items = self.take(key)
        if not isinstance(items, list | None):
            raise wrong(items, "a list", self.at(key))
        return items or []

    def tables(self, key: str) -> list["Fields"]:
        found = [Fields(item, f"{self.at(key)}[{n}]") for n, item in enumerate(self.items(key))]
        self._children += found
        return found

    def text(self, key: str) -> str:
        value = self.take(key)
        return "" if value is None else as_text(value, self.at(key))

    def texts(self, key: str) -> list[str]:
        return [as_text(item, f"{self.at(key)}[{n}]") for n, item in enumerate(self.items(key))]

    def text_table(self, key: str) -> dict[str, str]:
        table = self.table(key)
        return {name: table.text(name) for name in [*table.rest]}

    def choice(self, key: str, choices: Collection[str]) -> str:
        value = self.text(key)
        if value and value not in choices:
            raise wrong(value, f"one of {', '.join(choices)}", self.at(key))
        return value

    def number(self, key: str, minimum: int = 0, maximum: int = 1_000_000) -> int | None:
        value = self.take(key)
        if value is None:
            return None
        digits = re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*)?", str(value).strip())
        if not digits:
            raise wrong(value, "a whole number", self.at(key))
        if not minimum <= int(digits[1]) <= maximum:
            raise wrong(value, f"a number from {minimum} to {maximum}", self.at(key))
        return int(digits[1])

    def flag(self, key: str) -> bool:
        value = self.take(key)
        if value is not None and str(value).lower() not in BOOLEANS:
            raise wrong(value, "true or false", self.at(key))
        return BOOLEANS.get(str(value).lower(), False)

    def hand_over(self) -> dict[str, Any]:
        """All that remains, for a caller that passes it on."""
        rest, self.rest = self.rest, {}
        return rest

    def unread(self) -> Iterator[str]:
        yield from (self.at(key) for key, value in self.rest.items() if value not in (None, [], {}))
        for child in self._children:
            yield from child.unread()
