"""Kubernetes quantities, in exact arithmetic."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from oarlock._model.errors import InputError, quote

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_DECIMAL = {letter: 1000**power for power, letter in enumerate("kMGTPE", 1)}
_NANO = 10**9
_SUFFIXES: dict[str, Fraction | int] = {
    "": 1,
    "n": Fraction(1, _NANO),
    "u": Fraction(1, 10**6),
    "m": Fraction(1, 1000),
    **_BINARY,
    **_DECIMAL,
}
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_QUANTITY = re.compile(rf"({_NUMBER})(?:[eE]([+-]?[0-9]+)|([A-Za-z]*))")
_NEAR_MISS = re.compile(rf"({_NUMBER})\s*([kmgtpe])i?b?", re.IGNORECASE)
_SPELT_OUT = re.compile(rf"({_NUMBER})\s*(?:([kmgtpe])(i)?)?(b|bytes?)?", re.IGNORECASE | re.ASCII)
_MAX_LENGTH = 64
_MAX_AMOUNT = 2**63 - 1


def parse_quantity(value: object) -> Fraction:
    """Read `500m`, `0.5Gi`, `1e3` or a number, rounding up to a billionth as Kubernetes does."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"{quote(value)} is not a quantity; write one like 2, 500m or 4Gi")
    return _parse(str(value).strip())


@lru_cache(maxsize=256)  # every stored job is read many times, and most ask for the same
def _parse(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(_respelt(text)) if len(text) <= _MAX_LENGTH else None
    if not match or (match[3] or "") not in _SUFFIXES:
        raise InputError(f"{quote(text)} is not a quantity; {_advice(text[:_MAX_LENGTH])}")
    # Clamped, an absurd exponent costs nothing and still ends as too large or as 1n.
    exponent = max(-200, min(200, int(match[2] or 0)))
    amount = Fraction(match[1]) * Fraction(10) ** exponent * _SUFFIXES[match[3] or ""]
    if abs(amount) > _MAX_AMOUNT:
        raise InputError(f"{quote(text)} is too large; a quantity is below 8Ei")
    rounded = Fraction(math.ceil(abs(amount) * _NANO), _NANO)
    return rounded if amount >= 0 else -rounded


def _respelt(text: str) -> str:
    """`4GB`, `4GiB` and `4 Gi` as Kubernetes spells them. `4g` could be either, and stays."""
    match = _SPELT_OUT.fullmatch(text)
    if not match:
        return text
    number, letter, binary, in_bytes = match.groups("")
    if binary:
        return f"{number}{letter.upper()}i"
    if in_bytes:
        return number + ("k" if letter in ("k", "K") else letter.upper())
    return number + letter


def _advice(text: str) -> str:
    match = _NEAR_MISS.fullmatch(text)
    if not match:
        return "write one like 2, 500m or 4Gi"
    number, letter = match[1], match[2].upper()
    decimal = "k" if letter == "K" else letter
    return f"write {number}{decimal} (powers of 1000) or {number}{letter}i (powers of 1024)"


def format_milli(milli: int, *, size: bool) -> str:
    """The shortest exact quantity for an amount in thousandths; `size` allows Gi, G and so on."""
    whole, rest = divmod(milli, 1000)
    if rest:
        return f"{milli}m"
    forms = [str(whole)]
    if size and whole:
        units = {**_BINARY, **_DECIMAL}
        forms += [f"{whole // unit}{name}" for name, unit in units.items() if whole % unit == 0]
    return min(forms, key=len)


def format_size(count: float) -> str:
    """A number of bytes, rounded for people."""
    for name, unit in reversed(_BINARY.items()):
        if abs(count) >= unit:
            return f"{round(count / unit, 2):g}{name}"
    return f"{count:g}"
