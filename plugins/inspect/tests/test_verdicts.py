"""Who is blamed, for gangs that are awkward to make for real."""

import pytest

from oarlock_inspect._stacks import Frame, Process
from oarlock_inspect._verdicts import Rank, judge

C10D = "/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"


def at(*lines, call=None, returned=False):
    inner = (Frame(C10D, 9, call),) if call else ()
    samples = [(*inner, Frame("/code/train.py", line, "step")) for line in lines]
    keys = {"replica": "", "pid": 1, "parent": 0, "name": "python", "state": "S", "forked": False}
    return {"process": Process(**keys, samples=samples, returned=returned)}


WAITS, EXITED, LOST = at(7, call="all_reduce"), {"exited": True}, {"unknown": "did not answer"}


@pytest.mark.parametrize(
    ("gang", "blamed", "words"),
    [
        ([WAITS, at(3)], [1], "w-1 is at train.py:3 in step; the other waits in all_reduce"),
        ([at(3), at(3), WAITS], [], "all_reduce at train.py:7 in step; w-0 and w-1 are at"),
        ([WAITS, WAITS, at(9, call="barrier")], [2], "other 2 wait in all_reduce at train.py:7"),
        ([WAITS, at(9, call="barrier")], [], "w-1 waits in barrier at train.py:9 in step; no rank"),
        ([WAITS, WAITS, LOST], [2], "w-2 did not answer; the other 2 wait"),
        ([WAITS, WAITS, EXITED, at(3)], [3], "w-3 is at train.py:3"),
        ([WAITS, WAITS, {"unknown": "runs no Python"}], [2], "w-2 runs no Python; the other 2"),
        ([WAITS, WAITS, {"unknown": "runs no Python", "role": "cache"}], [], "no rank stands out"),
        ([at(3), at(3), at(4)], [2], "the other 2 are at train.py:3 in step"),
        ([at(3), at(4), at(5), at(6)], [], "1 more elsewhere; no rank stands out"),
        ([at(3), EXITED, EXITED], [], "w-0 is at train.py:3 in step"),
        ([at(4, 3), at(3, 3), at(5, 5)], [], "still running"),
        ([at(7, 7, call="all_reduce", returned=True), at(3, 3)], [], "still running"),
        ([*[at(3)] * 6, *[WAITS] * 994], range(6), "w-2 and 3 more are at train.py:3 in step; the"),
    ],
)
def test_verdicts(gang, blamed, words):
    verdict = judge([Rank(name=f"w-{number}", **keys) for number, keys in enumerate(gang)])
    assert [rank.name for rank in verdict.blamed] == [f"w-{number}" for number in blamed]
    assert words in verdict.text
