"""Tells Slurm's batch scripts from other files. A plugin reads them."""

import re
from pathlib import Path

from oarlock._files.documents import Source
from oarlock._files.limits import MAX_BYTES
from oarlock._model.errors import InputError

# An indented one counts only among the first comments; further down it is some program's text.
_DIRECTIVE = re.compile(
    r"^#SBATCH[\s-]|^#SLURM[ \t]+-|\A(?:[ \t]*+(?:#.*+)?\n)*?[ \t]++#SBATCH\s", re.MULTILINE
)


def has_directives(text: str) -> bool:
    return bool(_DIRECTIVE.search(text))


def batch_script_text(path: Path) -> str:
    """Empty for any other file. One that is too large, or wrongly encoded, still counts."""
    try:
        text = Source.read(path).text
    except InputError:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES).decode(errors="replace")
        except OSError:
            return ""
    return text if has_directives(text) else ""
