"""Durations such as `90s`, `1h30m` and `7d`."""

import re

from oarlock._model.errors import InputError, quote

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER}) ?(ms|[dhms]) ?")
_LONGEST = 3650 * 86400


def parse_duration(value: object) -> float:
    """Seconds, to the millisecond. A bare number is seconds."""
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if text[-1:] == "s" and len(text) < 9 and text.isascii() and text[:-1].isdigit():
        return float(text[:-1])  # as every stored job has two
    if re.fullmatch(_NUMBER, text[:64]):
        text += "s"
    if not text or len(text) > 64 or _PART.sub("", text):
        raise InputError(f"{quote(value)} is not a duration; write one like 90s, 15m, 1h30m or 7d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    if seconds > _LONGEST:
        raise InputError(f"{quote(value)} is too long; the limit is 3650d")
    return round(seconds, 3)


def format_duration(seconds: float) -> str:
    """The form that `parse_duration` reads back to the same value."""
    rest, text = round(seconds * 1000), ""
    for name, unit in _UNITS.items():
        count, rest = divmod(rest, round(unit * 1000))
        if count:
            text += f"{count}{name}"
    return text or "0s"
