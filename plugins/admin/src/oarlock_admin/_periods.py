"""The period of a report, from dates and durations as people type them."""

import calendar
import contextlib
import re
from datetime import datetime, timedelta

from pydantic import TypeAdapter

from oarlock import Duration, InputError

_DEFAULT_SECONDS = 30 * 86400
_MAX_LENGTH = 64
_DAYS_AGO = {"today": 0, "yesterday": 1}
# None has the day and the month both as numbers before the year, since that has two readings.
_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_FORMATS = (
    *(f"{day}{clock}" for day in _DAYS for clock in ("", " %H:%M", " %H:%M:%S")),
    *("%Y-%m", "%Y/%m", "%b %Y", "%B %Y", "%Y"),
)


def period(since: str | None, until: str | None, now: float) -> tuple[float, float | None]:
    """In seconds since the epoch. An end of None is now, by the clock of the home's machine."""
    end = None if until is None else _moment(until, now, "--until")
    last = now if end is None else min(now, end)
    start = last - _DEFAULT_SECONDS if since is None else _moment(since, now, "--since")
    if start >= last:
        raise InputError(f"{shown(start)} is not before {shown(last)}", field="--since")
    return start, end


def shown(moment: float | None) -> str:
    if moment is None:
        return "now"
    return f"{datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M %Z}"


def _moment(typed: str, now: float, flag: str) -> float:
    text = " ".join(typed.replace(", ", " ").split())
    with contextlib.suppress(ValueError, OverflowError):
        if len(text) <= _MAX_LENGTH:
            date = _date(text, datetime.fromtimestamp(now))
            moment = date.timestamp() if date else now - _seconds_ago(text)
            if moment >= -86400:
                shown(moment)  # which refuses the last day that Python knows
                return moment
    raise InputError(
        f"{typed[:_MAX_LENGTH]!r} is not a time; write how long ago, as in 12h, 30d or 6months, "
        "or a date, as in 2026-03-01 or '2026-03-01 14:30'",
        field=flag,
    )


def _date(text: str, now: datetime) -> datetime | None:
    """Local time, unless it names an offset."""
    word = text.lower()
    if word == "now":
        return now
    if word in _DAYS_AGO:
        return datetime(now.year, now.month, now.day) - timedelta(_DAYS_AGO[word])
    if match := re.fullmatch(r"([0-9]{1,3}) ?(?:(mo|months?)|y|yrs?|years?)(?: ago)?", word):
        months = now.year * 12 + now.month - 1 - int(match[1]) * (1 if match[2] else 12)
        year, month = months // 12, months % 12 + 1
        return now.replace(year, month, min(now.day, calendar.monthrange(year, month)[1]))
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(re.sub(" ?UTC$", "Z", text.upper()))
    for form in _FORMATS:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def _seconds_ago(text: str) -> float:
    text = re.sub(r"(?i)^(now)?-| ago$", "", text)
    if not text[-1:].isalpha():  # `30` would be seconds, and `12-01` twelve days and an hour
        raise ValueError(text)
    return float(TypeAdapter(Duration).validate_python(text))
