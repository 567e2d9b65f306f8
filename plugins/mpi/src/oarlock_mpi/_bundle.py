"""Joins modules into one text, for a Python where Oarlock is not installed.

They share the text's namespace, import only the standard library, and must run on Python 3.6.
That evaluates annotations, so any but `Any` and plain classes are written in quotes.
"""

import functools
import re
from pathlib import Path

_NOT_NEEDED = re.compile(
    r"^from (oarlock_mpi|typing|collections\.abc)\S* import (\([^)]*\)|.*)\n", re.MULTILINE
)
RSH = ("rsh/_wire", "rsh/_tree", "rsh/_server", "rsh/_client", "rsh/_ssh")


@functools.cache
def bundle(*modules: str) -> str:
    texts = ((Path(__file__).parent / f"{module}.py").read_text("utf-8") for module in modules)
    return _NOT_NEEDED.sub("", "\n".join(["Any = object", *texts]))


def python_script(module: str, *arguments: str) -> str:
    """A shell script that runs one of the replica's files, whatever the job's PYTHONPATH holds."""
    return f"""\
#!/bin/sh
python=${{OARLOCK_RSH_PYTHON:-$(command -v python3 || command -v python)}} || {{
  echo "oarlock: cannot run this job without python3, 3.6 or later, on the PATH" >&2
  exit 127
}}
exec "$python" -IS "$OARLOCK_FILES_DIR/{module}" {" ".join(arguments)} "$@"
"""
