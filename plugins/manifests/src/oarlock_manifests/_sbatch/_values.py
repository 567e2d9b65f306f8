"""Slurm's spellings of numbers, sizes and times. A ValueError says what to write instead."""

import math
import re
from typing import NamedTuple

MAX_ARRAY_SIZE = 100_000
_MAX_ARRAY_INDEX = 4_000_000
_NUMBER = r"\s*\+?([0-9]{1,15})"
_UNLIMITED = ("-1", "infinite", "unlimited")
# Days, hours, minutes and seconds, by the forms that Slurm knows.
_TIMES = ("{m}", "{m}:{s}", "{h}:{m}:{s}", "{d}-", "{d}-{h}", "{d}-{h}:{m}", "{d}-{h}:{m}:{s}")
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# By their numbers on Linux, from 1.
_SIGNAL_NAMES = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP
    TSTP TTIN TTOU URG XCPU
"""
_SIGNALS = dict(enumerate(_SIGNAL_NAMES.split(), 1))


def count(text: str) -> int:
    if not ((match := re.fullmatch(_NUMBER, text)) and 0 < int(match[1]) < 2**31 - 1):
        raise ValueError("write a whole number above 0")
    return int(match[1])


def node_counts(text: str) -> tuple[int, int]:
    """The fewest and the most."""
    advice = "write a number such as 2, or a range such as 2-4"
    listed = re.search("[,:]", text)
    parts = re.split("[-,]", re.sub(":[0-9]+(?=,|$)", "", text)) if listed else text.split("-", 1)
    numbers = []
    for part in parts:
        if not (match := re.fullmatch(rf"{_NUMBER}([kKmM]?)\s*", part)):
            raise ValueError(advice)
        numbers.append(int(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2].lower()])
    fewest, most = (min(numbers), max(numbers)) if listed else (numbers[0], numbers[-1])
    if not fewest or 0 < most < fewest:
        raise ValueError(advice)
    return fewest, most or fewest


def mebibytes(text: str) -> int:
    if not (match := re.fullmatch(f"{_NUMBER}(?:([KMGT])B?)?", text, re.IGNORECASE)):
        raise ValueError("write a whole number and K, M, G or T, as in 1500M or 16G")
    kibibytes = int(match[1]) << 10 * "KMGT".index((match[2] or "M").upper())
    return -(-kibibytes // 1024)


def minutes(text: str) -> int:
    """Seconds are rounded up. 0 is no limit."""
    if text.lower() in _UNLIMITED:
        return 0
    for form in _TIMES:
        if match := re.fullmatch(re.sub(r"\{(.)\}", r"(?P<\1>[0-9]{1,9})", form), text):
            seconds = sum(int(number) * _SECONDS[u] for u, number in match.groupdict().items())
            return -(-seconds // 60)
    raise ValueError("write MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS, as in 1:30:00")


class Resource(NamedTuple):
    name: str
    type: str
    number: int


def resources(text: str) -> list[Resource]:
    """As `--gres` lists them. Of those with the same name and type, the last counts."""
    found = {}
    for item in [] if text.lower() in ("", "none") else text.split(","):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", item))
        amount = re.fullmatch(f"{_NUMBER}(?:([KMGTP])(?:i?B)?)?", rest[-1], re.I) if rest else None
        kind = rest[:-1] if amount else rest
        if len(kind) > 1 or not all(re.fullmatch(r"[\w.+-]+", part) for part in (name, *kind)):
            raise ValueError("write NAME:COUNT or NAME:TYPE:COUNT, as in gpu:2 or gpu:a100:2")
        if name != "gpu" and name.lower() in ("gpu", "gpus"):
            raise ValueError("Slurm's name for them is gpu")
        if name == "gpu" and kind and re.fullmatch(r"-?[0-9.]+|-.*", kind[0]) and not amount:
            raise ValueError("write a whole number of GPUs")
        power = " KMGTP".index((amount[2] or " ").upper()) if amount else 0
        number = int(amount[1]) << 10 * power if amount else 1
        if number:
            found[name, *kind] = Resource(name, "".join(kind), number)
    return [*found.values()]


def gpus(text: str) -> list[Resource]:
    """As `--gpus` and its relatives list them."""
    try:
        return resources(",".join(f"gpu:{item}" for item in text.split(",")))
    except ValueError:
        raise ValueError("write COUNT or TYPE:COUNT, as in 2 or a100:2") from None


class Array(NamedTuple):
    indexes: list[int]
    step: int
    max_parallel: int


def array(text: str) -> Array:
    advice = "write indexes such as 0-15, 1,3,5 or 0-15:4, and %2 to run two at a time"
    ranges = []
    for item in filter(None, text.split(",")):
        form = rf"\[?{_NUMBER}\]?(?:-{_NUMBER}\]?(?::{_NUMBER}\]?)?)?(?:%[0-9]{{0,9}}\]?)?"
        if not (match := re.fullmatch(form, item)):
            raise ValueError(advice)
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or not step:
            raise ValueError(advice)
        if last > _MAX_ARRAY_INDEX:
            raise ValueError(f"Slurm's largest index is {_MAX_ARRAY_INDEX:,}")
        ranges.append(range(first, last + 1, step))
    if not ranges:
        raise ValueError(advice)
    if sum(map(len, ranges)) > MAX_ARRAY_SIZE:
        raise ValueError(f"the limit is {MAX_ARRAY_SIZE:,} jobs")
    limit = re.search("%([0-9]*)", text)
    step = next((each.step for each in ranges if each.step > 1), 1)
    return Array(sorted(set[int]().union(*ranges)), step, int(limit[1] or 0) if limit else 0)


class Signal(NamedTuple):
    name: str
    seconds: int
    shell_only: bool


def signal(text: str) -> Signal:
    form = rf"(R?B?R?):?(?:SIG)?([A-Z]+[12]?|[0-9]{{1,5}})(?:@{_NUMBER})?"
    if match := re.fullmatch(form, text.upper()):
        name, seconds = match[2], int(match[3] or 60)
        known = int(name) > 0 if name.isdigit() else name in _SIGNALS.values()
        if known and seconds < 2**16:
            name = _SIGNALS.get(int(name), name) if name.isdigit() else name
            return Signal(name, seconds, "B" in match[1])
    raise ValueError("write a signal and the seconds before the limit, as in USR1@120")


def host_count(text: str) -> int:
    """Of a list such as `a,b[1-3,7]`."""
    if re.search(r"[/{$<]", text):
        raise ValueError("give --nodes too, as the hosts cannot be counted")
    total = 0
    for host in set(re.findall(r"(?:[^,\s\[]|\[[^\[\]]*\])+", text)):
        sizes = []
        for group in re.findall(r"\[(.*?)\]", host):
            ends = [re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", r) for r in group.split(",")]
            if not all(end and int(end[2] or end[1]) >= int(end[1]) for end in ends):
                raise ValueError("write hosts such as node1,node[3-5]")
            sizes.append(sum(int(end[2] or end[1]) - int(end[1]) + 1 for end in ends if end))
        total += math.prod(sizes[:8])
    return total
