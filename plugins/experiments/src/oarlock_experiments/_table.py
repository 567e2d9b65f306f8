"""A job's `[sweep]`, and the points that it stands for."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from oarlock import InputError, Integer, Options, Text

MAX_POINTS = 100_000
NAME = r"[A-Za-z_][\w.-]*"
_RANGE = re.compile(r"(-?[0-9]{1,18}) *\.\. *(-?[0-9]{1,18})")


def _name(name: str) -> str:
    if not re.fullmatch(NAME, name := name.strip(), re.ASCII):
        raise InputError(f"{name[:60]!r} is not a name; use letters, digits, _, - and dots")
    return name


def _flattened(table: object, prefix: str = "") -> object:
    """TOML reads the key `model.lr` as a table in a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = _flattened(value, f"{prefix}{key}.")
        flat |= inner if isinstance(inner, dict) and inner else {f"{prefix}{key}": value}
    return flat


def _listed(values: object) -> object:
    """Text is as on the command line: values between commas, each of which may be a range."""
    if not isinstance(values, str):
        return values if isinstance(values, list | tuple | range) else [values]
    items = [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", values)]
    if "" in items:
        raise InputError(f"{values[:60]!r} has an empty value; write values such as 0.1,0.01")
    if re.fullmatch(r"\[.*,.*\]|\{.*,.*\}", values.strip()) and "\\," not in values:
        raise InputError("leave out the brackets, or write \\, for a comma inside a value")
    parts = [_range(item) or [item] for item in items]
    _refuse_too_many(sum(map(len, parts)))
    return [value for part in parts for value in part]


class _Range(Sequence[str]):
    def __init__(self, first: str, last: str) -> None:
        step = 1 if int(first) <= int(last) else -1
        self._numbers = range(int(first), int(last) + step, step)
        self._width = len(first) if re.match("0[0-9]", first) else 0

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return f"{self._numbers[index]:0{self._width}}"


def _range(item: str) -> Sequence[str] | None:
    if ends := _RANGE.fullmatch(item):
        return _Range(ends[1], ends[2])
    if re.fullmatch(r"[-+.0-9e]*[0-9] *\.\.[-+.0-9e ]*", item):
        raise InputError(f"{item[:60]!r} is not a range of whole numbers, such as 1..3")
    return None


def _refuse_too_many(size: int) -> None:
    if size > MAX_POINTS:
        raise InputError(f"has {size:,} points, and the limit is {MAX_POINTS:,}")


def _some(values: tuple[str, ...]) -> tuple[str, ...]:
    if not values:
        raise InputError("has no values")
    return values


_Name = Annotated[Text, AfterValidator(_name)]
_Values = Annotated[
    tuple[Text, ...],
    BeforeValidator(_listed, json_schema_input_type=list[Text] | Text),
    AfterValidator(_some),
]
_Point = Annotated[dict[_Name, Text], BeforeValidator(_flattened)]


class SweepTable(Options):
    """Makes many jobs from one. With `points` and a `grid`, each point runs over the whole grid."""

    grid: Annotated[dict[_Name, _Values], BeforeValidator(_flattened)] = Field(
        default_factory=dict,
        description="The values of each parameter. There is a job for every combination, and the "
        "last key varies fastest.",
    )
    points: tuple[_Point, ...] = Field(
        default=(), description="Tables of parameters. There is a job for each table."
    )
    max_parallel: Annotated[Integer, Field(ge=1)] | None = Field(
        default=None, description="How many of the sweep's jobs may run at once."
    )
    extends: Text | None = Field(
        default=None, description="The id of one of your sweeps, which these points then join."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.grid or self.points):
            raise InputError("has no points; give it a grid, as with --grid lr=0.1,0.01")
        _refuse_too_many(math.prod(map(len, self.grid.values())) * max(1, len(self.points)))
        names = {name: None for point in self.points for name in point}
        for number, point in enumerate(self.points):
            for name in sorted(names.keys() - point.keys()):
                message = f"has no {name}, which another point has"
                raise InputError(message, field=f"points.{number}")
        for name in sorted(names.keys() & self.grid.keys()):
            raise InputError("is also in points; keep one", field=f"grid.{name}")
        return self

    def all_points(self) -> list[Mapping[str, str]]:
        return [
            {**point, **dict(zip(self.grid, values, strict=True))}
            for point in self.points or [{}]
            for values in itertools.product(*self.grid.values())
        ]
