"""Follows the pages that teach, as a reader would.

- In a `console` block, a line that starts with `$ ` is run, and the lines below it must appear in
  its output, in order. `...` stands for anything, and ids and times may differ.
- A block after a paragraph that says "save ... as `NAME`" is written to that file.
- A `text` block quotes messages that are hard to cause. They are looked for in the source.
"""

import re
import subprocess
import tomllib
from dataclasses import dataclass

import pytest

from scratch import ROOT, eventually

GUIDE = "docs/getting-started.md"
# The suite that runs a page's commands, unless their heading is in SECTIONS.
PAGES = {
    "README.md": "frameworks",
    GUIDE: "frameworks",
    "docs/from-torchrun.md": "frameworks",
    "docs/from-slurm.md": "tests",
    "docs/from-kubeflow.md": "tests",
    "docs/troubleshooting.md": "tests",
}
SECTIONS = {"Lightning scripts": "stacks", "On Slurm": "slurm", "On Kubernetes": "cluster"}

_PARTS = re.compile(r"^#+ ([^\n]+)|^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_FAILURE = re.compile(r"oarlock: (error:|(job|sweep) \S+ failed)|Error:")
_VARYING = {
    r" ?\.\.\. ?": ".*",
    r"(?<=\w)-[a-z0-9]{7}\b": r"-\w{7}",  # the end of an id
    r"\b\d+(?:\.\d)?s\b": r"[\dms.]+",  # a duration
    r"(?<=\.\d{3})\d+": r"\d*",  # decimals that depend on the processor
}


@dataclass
class Block:
    heading: str
    language: str
    text: str
    file: str | None


def blocks(page):
    text, heading = (ROOT / page).read_text(), ""
    for part in _PARTS.finditer(text):
        if part[1]:
            heading = part[1]
        else:
            paragraph = text[: part.start()].rstrip().rpartition("\n\n")[2]
            saved = re.search(r"[Ss]ave\s\w+\sas\s`(.+?)`", paragraph)
            yield Block(heading, part[2], part[3], saved and saved[1])


def steps(page, suite):
    """Each command, with the output that is shown for it."""
    for block in blocks(page):
        if block.language == "console" and SECTIONS.get(block.heading, PAGES[page]) == suite:
            before, *commands = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
            assert not before, f"{page}: output with no command: {before}"
            for command, *shown in map(str.splitlines, commands):
                yield command, shown


def pages_for(suite):
    return [page for page in PAGES if any(steps(page, suite))]


def runtime_options(name):
    """As the guide configures that runtime."""
    tables = (tomllib.loads(block.text) for block in blocks(GUIDE) if block.language == "toml")
    [options] = [table["runtimes"][name] for table in tables if name in table.get("runtimes", ())]
    return options


def missing(shown, printed):
    """The first line that is shown and was not printed in its turn, or None."""
    lines = (" ".join(line.split()) for line in printed.splitlines())
    for line in shown:
        if line.strip() not in ("", "...") and not any(map(_pattern(line).fullmatch, lines)):
            return line
    return None


def _pattern(line):
    parts = re.split("|".join(f"({part})" for part in _VARYING), " ".join(line.split()))
    # After each literal part comes a group for each kind, of which one has matched.
    kinds = [None, *_VARYING.values()] * len(parts)
    pairs = zip(parts, kinds, strict=False)
    return re.compile("".join(kind or re.escape(part) for part, kind in pairs if part))


def follow(oarlock, page, suite, replacing=None):
    """`replacing` maps words in the page's files to those that fit a test cluster."""
    for block in (*blocks(GUIDE), *blocks(page)):
        if block.file:
            text = block.text
            for old, new in (replacing or {}).items():
                text = text.replace(old, new)
            oarlock.write(block.file, text)
    for command, shown in steps(page, suite):
        _check(oarlock, command, shown)


def _check(oarlock, command, shown):
    fails = bool(shown and _FAILURE.match(shown[-1]))
    problems = []

    def as_shown():
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        done = subprocess.run(["bash", "-c", command], text=True, timeout=250, **pipes)
        printed = done.stdout.replace(str(oarlock.home), "/home/ada/.local/state/oarlock")
        line = missing(shown, printed)
        problems[:] = [f"$ {command}\n{printed}\nexit status {done.returncode}; not found: {line}"]
        return line is None and bool(done.returncode) == fails

    try:
        # A reader types more slowly than a job changes its status.
        looks = command.startswith(("oarlock status", "oarlock list"))
        assert eventually(as_shown) if looks else as_shown()
    except AssertionError:
        pytest.fail(problems[0], pytrace=False)
