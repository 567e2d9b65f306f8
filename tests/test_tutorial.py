"""Follows docs/tutorial.md from top to bottom, as a reader would.

An `sh` block is run, and a `text` block is what the one before it prints. Any other block is the
file whose name ends the paragraph above it.
"""

import re
import shlex

import pytest

from installation import run
from scratch import ROOT

pytest_plugins = ["installation"]
pytestmark = pytest.mark.packaging

BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def test_the_tutorial_works(workbench, oarlock, tmp_path):
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    assert {"sh", "text", "python"} <= {language for _, language, _ in blocks}
    folder, printed, mark = oarlock.folder, "", tmp_path / "folder"
    for path, language, text in blocks:
        if language == "sh":
            script = f'{text}printf %s "$PWD" > {shlex.quote(str(mark))}'
            printed = run("sh", "-ec", script, env=workbench.environment(), cwd=folder).stdout
            folder = folder / mark.read_text()
        elif language == "text":
            assert [line for line in text.splitlines() if f"{line}\n" not in printed] == []
        else:
            assert path, f"the tutorial does not say where this goes:\n{text}"
            (folder / path).write_text(text)

    assert workbench.plugins()["tally"] == "oarlock-tally"
    # What the reader's `tox` would add.
    workbench.run("ruff", "check", ".", cwd=folder)
    workbench.run("ruff", "format", "--check", ".", cwd=folder)
    workbench.run("mypy", cwd=folder)
