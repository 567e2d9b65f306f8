"""Amounts of CPU, memory, GPUs and extended resources."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Any, Self

from oarlock._model.errors import InputError, quote, suggest
from oarlock._model.quantity import format_milli, format_size, parse_quantity

_STANDARD = ("cpu", "memory", "gpu", "ephemeral-storage")
_EXTENDED = re.compile(r"hugepages-\w+|[a-z0-9][a-z0-9.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_ALIASES = {"nvidia.com/gpu": "gpu"}


def _is_size(name: str) -> bool:
    return name in ("memory", "ephemeral-storage") or name.startswith("hugepages-")


def format_amount(name: str, milli: int) -> str:
    """An amount of one resource, rounded for people."""
    return format_size(milli / 1000) if _is_size(name) else f"{milli / 1000:.12g}"


class Resources(Mapping[str, Fraction]):
    """An immutable map from resource name to amount, in cores, bytes or devices.

    A name that is absent is 0 in a request and has no limit in a queue's `max`.
    `milli` holds the same amounts as whole thousandths, for fast arithmetic.
    """

    __slots__ = ("_milli",)

    def __init__(self, amounts: Mapping[str, object] | None = None, /, **more: object) -> None:
        self._milli: dict[str, int] = {}
        for key, value in {**(amounts or {}), **more}.items():
            name = _ALIASES.get(key, key)
            if name in self._milli:
                raise InputError(f"{name} is given twice; keep one", field=key)
            try:
                self._milli[name] = _read(name, value)
            except InputError as error:
                raise InputError(error.message, field=key) from None

    @classmethod
    def from_milli(cls, milli: Mapping[str, int]) -> Self:
        """From amounts in thousandths, unchecked."""
        resources = cls.__new__(cls)
        resources._milli = dict(milli)
        return resources

    @property
    def milli(self) -> Mapping[str, int]:
        return MappingProxyType(self._milli)

    @property
    def cpu(self) -> float:
        return self._milli.get("cpu", 0) / 1000

    @property
    def gpu(self) -> int:
        return self._milli.get("gpu", 0) // 1000

    def quantities(self) -> dict[str, int | str]:
        """Exact amounts, as a job file gives them."""
        texts = {
            name: format_milli(milli, size=_is_size(name)) for name, milli in self._milli.items()
        }
        return {name: int(text) if text.isdigit() else text for name, text in texts.items()}

    def __getitem__(self, name: str) -> Fraction:
        return Fraction(self._milli[name], 1000)

    def __iter__(self) -> Iterator[str]:
        return iter(self._milli)

    def __len__(self) -> int:
        return len(self._milli)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self._milli == other._milli

    def __hash__(self) -> int:
        return hash(frozenset(self._milli.items()))

    def __add__(self, other: "Resources") -> "Resources":
        total = dict(self._milli)
        for name, milli in other._milli.items():
            total[name] = total.get(name, 0) + milli
        return Resources.from_milli(total)

    def __sub__(self, other: "Resources") -> "Resources":
        """What is left of each of these resources; never below zero."""
        taken = other._milli
        return Resources.from_milli(
            {name: max(0, milli - taken.get(name, 0)) for name, milli in self._milli.items()}
        )

    def __mul__(self, count: int) -> "Resources":
        return Resources.from_milli({name: milli * count for name, milli in self._milli.items()})

    def __str__(self) -> str:
        return ", ".join(f"{name} {format_amount(name, n)}" for name, n in self._milli.items())

    def __repr__(self) -> str:
        return f"Resources({self.quantities()})"

    @classmethod
    def _validate(cls, value: object) -> "Resources":
        if isinstance(value, Resources):
            return value
        if not isinstance(value, dict):
            raise InputError('expected a table such as { cpu = 2, memory = "4Gi", gpu = 1 }')
        return cls(value)

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: object, _handler: object) -> Any:
        from pydantic_core import core_schema  # commands that only read do without pydantic

        return core_schema.no_info_plain_validator_function(
            cls._validate,
            serialization=core_schema.plain_serializer_function_ser_schema(cls.quantities),
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, _schema: object, _handler: object) -> dict[str, Any]:
        amount = {"type": ["string", "number"]}
        return {
            "type": "object",
            "properties": dict.fromkeys(_STANDARD, amount),
            "patternProperties": {"/|^hugepages-": amount},
            "additionalProperties": False,
        }


def _refuse_choice_of_gpus(value: str | Sequence[object]) -> None:
    text = value.strip(" \"'") if isinstance(value, str) else f"device={','.join(map(str, value))}"
    if text.lower() == "all":
        raise InputError("is a count; on the command line, --gpu all asks for all of a machine's")
    if typed := re.fullmatch(r"(?!cuda:)[A-Za-z]\w*:([0-9]{1,4})", text):
        raise InputError(f"is only a count, so write {typed[1]}; a model cannot be chosen here")
    if ends := re.fullmatch(r"([0-9]{1,2})-([0-9]{1,2})", text):
        text = f"device={','.join(map(str, range(int(ends[1]), int(ends[2]) + 1)))}"
    if re.fullmatch(r"(device=|cuda:|GPU-|MIG-|[0-9]+,)[\w:, -]{1,400}", text):
        cards = re.sub(r"device=|cuda:| ", "", text)
        raise InputError(
            f"is a count of GPUs, not a choice of cards; ask for {cards.count(',') + 1}, and "
            f"choose them by submitting with CUDA_VISIBLE_DEVICES={cards}"
        )


def _read(name: str, value: object) -> int:
    if name not in _STANDARD and not _EXTENDED.fullmatch(str(name)):
        raise InputError(
            f"unknown resource; {suggest(str(name), _STANDARD, 'resources')}. "
            "Others have a domain, as in example.com/fpga"
        )
    if name == "gpu" and isinstance(value, str | list | tuple):
        _refuse_choice_of_gpus(value)
    amount = value if isinstance(value, Fraction) else parse_quantity(value)
    if amount < 0:
        raise InputError(f"{quote(value)} is negative; ask for 0 or more")
    if amount.denominator != 1 and name != "cpu" and not _is_size(name):
        raise InputError(f"{quote(value)} is a fraction; devices are handed out whole")
    return math.ceil(amount * 1000)
