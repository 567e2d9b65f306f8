"""A gang's output reads as it would on a terminal of each replica's own."""

import io
import itertools
import random
import sys
from types import SimpleNamespace

import pexpect
import pytest

from oarlock import LogChunk
from oarlock._cli.log_printer import LogPrinter
from oarlock._files.screen import MAX_HEIGHT, Screen, shown_lines, unstyled
from redrawing import PROGRAMS, on_a_terminal, output_of, scribble, terminal, tidy

REPLICAS = ("worker-0", "worker-1")
WIDE = "\u8bad" * 30


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def _window(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "100", "LINES": "60"}.items():
        monkeypatch.setenv(name, value)


def write(printer, replica, data):
    printer.write(LogChunk(replica=replica, attempt=1, data=data))


def cut(data, chance, longest):
    while data:
        size = chance.randint(1, longest)
        yield data[:size]
        data = data[size:]


def own(lines, name):
    return tidy(line[len(name) + 3 :] for line in lines if line.startswith(f"[{name}]"))


@pytest.mark.parametrize("longest", [1, 5, 1000])
def test_moves_and_erasures_leave_what_a_terminal_shows(longest):
    for seed in range(300):
        text, screen = scribble(seed), Screen()
        out = "".join(screen.write(piece, 0) for piece in cut(text, random.Random(seed), longest))
        assert tidy(unstyled(out + screen.finish()).split("\n")) == on_a_terminal(text), text


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("loss 0.125\rloss 0.1\r\x1b[0m\n", ["loss 0.1"]),
        ("a\nb\n\x1b[2Ac\nd\n", ["c", "d"]),
        ("a\x1b[9Ab\x1b[9Bc", ["abc"]),
        ("a \x1b7b\nc\x1b8d", ["a d", "c"]),
        ("a\x1b[H\x1b[2Jb", ["a", "b"]),
        ("\x1b]8;;file:x\x1b\\a\x1b]8;;\x1b\\\x1b(B\x1b[m\bb\x1b[3", ["b"]),
        (f"a\x1b[{'9' * 5000}Cb", [f"a{' ' * 999}b"]),
        ("a\n\n  \n", ["a", "", "  "]),
        ("a" + "\r" * (1 << 22), ["a"]),
    ],
    ids=range(9),
)
def test_other_sequences(text, lines):
    assert shown_lines(text) == lines


def test_colours_stay_where_they_were():
    screen, text = Screen(), "\x1b[31mabc\x1b[32mdef\x1b[0m\x1b[3G\x1b[34mXY\x1b[0m\nplain\n"
    shown = [terminal(out).buffer for out in (text, screen.write(text, 0) + screen.finish())]
    assert shown[0] == shown[1]


@pytest.mark.parametrize(
    ("stream", "longest"), [(io.StringIO, 3), (io.StringIO, 1 << 20), (Terminal, 200)]
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_real_bars_leave_their_last_state_however_they_are_cut(
    program, longest, stream, monkeypatch
):
    monkeypatch.setattr("oarlock._cli.log_printer.time", SimpleNamespace(monotonic=lambda: 0))
    text, chance = output_of(program), random.Random(0)
    printer = LogPrinter(out := stream(), labelled=True)
    for pieces in itertools.zip_longest(*(cut(text.encode(), chance, longest) for _ in REPLICAS)):
        for name, piece in zip(REPLICAS, pieces, strict=True):
            write(printer, name, piece or b"")
    printer.finish()
    shown = on_a_terminal(out.getvalue()) if stream is Terminal else out.getvalue().splitlines()
    expected = on_a_terminal(text)
    assert [own(map(unstyled, shown), name) for name in REPLICAS] == [expected] * 2
    assert len(shown) == 2 * len(expected)


def test_ordinary_lines_are_not_held_and_others_only_for_a_moment():
    screen = Screen()
    assert screen.write("one\n\ntwo\n\r 10%", now=0) == "one\n\ntwo\n"
    assert screen.write("\r100%\n", now=1) == ""
    assert screen.write("three\n", now=1) == "100%\nthree\n"
    assert screen.write("\router\n\rinner\x1b[A\rsaid\n\router", now=2) == ""
    assert screen.release_due(screen.due) == "said\n"
    assert (screen.held, screen.due) == (["outer"], None)
    assert screen.write("\nfour\n", now=60) == "outer\nfour\n"


def test_a_row_that_changes_after_it_was_printed_is_printed_again():
    screen = Screen()
    assert screen.write("a 1\nb 1\nc 1\n", now=0) == "a 1\nb 1\nc 1\n"
    for n in range(2, 50):
        assert screen.write(f"\x1b[2Ab {n}\n\n", now=n) == ""
    assert screen.finish() == "b 49\n"


@pytest.mark.parametrize("piece", ["x\n", "x" * 9999 + "\n", "x", "\x1b[1m"], ids=range(4))
def test_little_is_held_and_nothing_is_lost(piece):
    screen, count = Screen(), (3 << 20) // 100 // len(piece) + 1
    out = screen.write("\x1b[?25l", 0)
    for _ in range(100):
        out += screen.write(piece * count, 0)
        assert len(screen.held) <= MAX_HEIGHT + 1
        assert sum(map(len, screen.held)) <= 1 << 20
    assert (out + screen.finish()).count("x") == piece.count("x") * count * 100


def test_replicas_that_come_in_turn_stay_in_turn():
    printer = LogPrinter(out := io.StringIO(), labelled=True, in_turn=True)
    write(printer, "a", b"\r100%\n")
    write(printer, "b", b"start\n")
    assert out.getvalue() == "[a] 100%\n[b] start\n"


def test_a_terminal_shows_every_replicas_bars_live_below_the_lines(monkeypatch):
    monkeypatch.setattr(sys, "stderr", out := Terminal())
    printer = LogPrinter(out, labelled=True)
    for name, percent in itertools.product("ab", range(10)):
        write(printer, name, f"\router\n\rinner {percent}\x1b[A".encode())
    write(printer, "c", b"a line\n")
    printer.say("a message")
    bars = ["[a] outer", "[a] inner 9", "[b] outer", "[b] inner 9"]
    assert on_a_terminal(out.getvalue()) == ["[c] a line", "oarlock: a message", *bars]
    printer.finish()


def test_bars_that_do_not_fit_the_window_leave_nothing_behind(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("LINES", "5")
    printer = LogPrinter(out := Terminal(), labelled=True)
    write(printer, "z", b"a line\n")
    for percent, name in itertools.product(range(3), "abcdef"):
        write(printer, name, f"\r{percent}{WIDE}\n\rinner\x1b[A".encode())
    shown = on_a_terminal(out.getvalue(), columns=20, rows=5)
    assert shown == ["[z] a line", *(f"[{name}] inner" for name in "abcd")]
    printer.finish()
    printer = LogPrinter(out := Terminal(), labelled=True)
    for percent in range(3):
        write(printer, "a", f"\r{percent}{WIDE}\n\rinner\x1b[A".encode())
    assert [line[:5] for line in on_a_terminal(out.getvalue(), columns=20)] == ["[a] 2", "[a] i"]
    printer.finish()


@pytest.mark.parametrize("program", ["tqdm", "rich progress"])
def test_run_and_logs_of_a_gang(oarlock, program):
    script = oarlock.write("bars.py", PROGRAMS[program])
    expected = on_a_terminal(output_of(program))
    piped = oarlock("run", "--name", "bars", "-n", 2, "--", sys.executable, script).stdout
    for out in (piped, oarlock("logs", "bars").stdout):
        assert [own(unstyled(out).splitlines(), name) for name in REPLICAS] == [expected] * 2
    arguments = ["-m", "oarlock", "run", "-f", "command", "-n", "2", sys.executable, str(script)]
    with pexpect.spawn(sys.executable, arguments, timeout=60, dimensions=(60, 100)) as child:
        shown = on_a_terminal(child.read().decode())
    assert [own(shown, name) for name in REPLICAS] == [expected] * 2
    assert len(shown) == 2 * len(expected) + 2


def test_a_line_among_bars_does_not_wait_for_more_output(oarlock):
    command = r"printf '\router\n\rinner\033[A\rsaid\n\router'; exec sleep 600"
    job = oarlock.submit("-n", 2, "--", "sh", "-c", command)
    follower = oarlock.start("logs", "-f", job)
    assert {follower.stdout.readline() for _ in REPLICAS} == {f"[{n}] said\n" for n in REPLICAS}
    oarlock("stop", job)
    assert follower.stdout.read().count("outer") == 2
