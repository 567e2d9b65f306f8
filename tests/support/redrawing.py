"""Programs that redraw their output, and a terminal emulator to say what they should leave."""

import functools
import random
import subprocess
import sys

_TQDM = """
import functools, tqdm
bar = functools.partial(tqdm.trange, mininterval=0, ncols=50, bar_format="{l_bar}{bar}| {n}")
print("start", flush=True)
"""
_RICH = """
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, Progress
console = Console(force_terminal=True, width=60, height=30, _environ={"TERM": "xterm"})
console.print("start")
"""
PROGRAMS = {
    "tqdm": _TQDM
    + """
for epoch in bar(3, desc="epoch"):
    for step in bar(20, desc="step", leave=False):
        for _ in bar(3, desc="micro", leave=False):
            pass
    tqdm.tqdm.write(f"loss {epoch}", file=tqdm.std.sys.stderr)
print("done")
""",
    "tqdm that leaves its bars": _TQDM
    + """
for epoch in bar(3, desc="\\u8bad\\u7ec3 epoch", colour="green"):
    for step in bar(20, desc="step"):
        pass
""",
    "rich progress": _RICH
    + """
with Progress("{task.description}", BarColumn(), "{task.completed}", console=console) as progress:
    epochs = progress.add_task("epoch", total=3)
    for epoch in range(3):
        steps = progress.add_task(f"steps {epoch}", total=20)
        for _ in range(20):
            progress.update(steps, advance=1, refresh=True)
        console.print(f"loss {epoch}\\naccuracy {epoch}")
        progress.update(epochs, advance=1)
        if epoch < 2:
            progress.remove_task(steps)
print("done")
""",
    "rich live, then gone": _RICH
    + """
with Live(console=console, transient=True) as live:
    for n in range(30):
        live.update("\\n".join(f"[red]row[/] {n}" for _ in range(1 + n % 5)), refresh=True)
print("done")
""",
}


@functools.cache
def output_of(program):
    command = [sys.executable, "-X", "utf8", "-c", PROGRAMS[program]]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    return done.stdout.decode()


def scribble(seed):
    """Random text, moves and erasures, which never leave the rows that it has made."""
    chance, text, y, bottom = random.Random(seed), "\x1b[?25l", 0, 0
    for _ in range(40):
        n = chance.randint(1, 4)
        moves = [("\n", 1), ("\r\n", 1)]
        moves += [(f"\x1b[{n}{command}", -n) for command in "AAF" if n <= y]
        moves += [(f"\x1b[{n}{command}", n) for command in "BE" if y + n <= bottom]
        still = [f"\x1b[{n}{command}" for command in "CDG"] + ["\b" * n, "\r\x1b[K", "\x1b[J"]
        still += ["\x1b[K", "\x1b[1K", "\x1b[2K", f"\x1b[3{n}m", "\x1b[0m"]
        word = "".join(chance.choices("ab\u00e9\u2588", k=n))
        piece, down = chance.choice(chance.choice([moves, [(s, 0) for s in still], [(word, 0)]]))
        text, y, bottom = text + piece, y + down, max(bottom, y + down)
    return text


def terminal(text, columns=100, rows=60):
    import pyte  # here, so that environments without it can collect the tests

    screen = pyte.Screen(columns, rows)
    pyte.Stream(screen).feed(text.replace("\n", "\r\n"))
    return screen


def on_a_terminal(text, **size):
    screen = terminal(text, **size)
    cells = ((screen.buffer[y][x] for x in range(screen.columns)) for y in range(screen.lines))
    return tidy("".join(cell.data for cell in row) for row in cells)


def tidy(lines):
    """Without the spaces and last empty lines, which cannot be seen."""
    return "\n".join(line.rstrip() for line in lines).rstrip().splitlines()
