"""The commands in the README and the guides do what those pages show."""

import ast
import re
import shutil

import pytest

from guides import PAGES, SECTIONS, blocks, follow, missing, pages_for
from scratch import ROOT

# Shell blocks that no test runs, by how they end.
NOT_RUN = {
    "oarlock run --processes 3 examples/pytorch/train.py": "installs; test_pytorch.py trains it",
    "pip install tox && tox": "runs these tests",
    "pip install /path/to/oarlock": "installs; test_packaging.py installs by path",
}
MARKS = {"tests": (), "frameworks": pytest.mark.frameworks, "stacks": pytest.mark.stacks}
BLOCKS = [block for page in PAGES for block in blocks(page)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("page", "suite"),
    [pytest.param(page, suite, marks=MARKS[suite]) for suite in MARKS for page in pages_for(suite)],
)
def test_a_page_does_what_it_shows(oarlock, page, suite):
    oarlock.configure('[runtimes.local]\ntype = "local"\ncapacity = { cpu = 8, gpu = 0 }')
    shutil.copytree(ROOT / "examples/pytorch", oarlock.folder / "examples/pytorch")
    follow(oarlock, page, suite)


def test_every_block_is_checked_or_has_a_reason_not_to_be():
    # test_docs.py loads the TOML.
    others = [
        b.text for b in BLOCKS if not b.file and b.language not in ("console", "text", "toml")
    ]
    assert [text for text in others if not text.strip().endswith(tuple(NOT_RUN))] == []
    assert len(others) == len(NOT_RUN)
    assert all(text.count("\n") == 1 for text in others)
    assert {*PAGES.values(), *SECTIONS.values()} <= {*MARKS, "slurm", "cluster"}
    assert all(map(pages_for, SECTIONS.values()))


def test_quoted_messages_are_in_the_source():
    files = [*ROOT.glob("core/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = "".join(block.text for block in BLOCKS if block.language == "text")
    parts = [part.strip(" :;,()") for part in re.split(r"\.\.\.|\n|[:;] ", quoted)]
    assert any(parts)
    assert [part for part in parts if part not in source] == []


def test_only_ids_times_and_last_decimals_may_differ():
    shown = ["job a-cn2v62n   failed after 4.8s: ...", "...", "loss 0.12345"]
    printed = "job a-x7k2m9q failed after 1m5s: why\nmore\nloss 0.12399"
    assert missing(shown, printed) is None
    assert missing(shown, printed.replace("failed", "succeeded")) == shown[0]
    assert missing(shown, printed.replace("0.123", "0.124")) == shown[2]
    assert missing(shown[::-1], printed) == shown[0]
