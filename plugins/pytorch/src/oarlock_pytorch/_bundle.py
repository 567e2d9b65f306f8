"""Joins a package's modules into one text, for a Python where Oarlock is not installed.

They share the text's namespace, import only the standard library, and must run on Python 3.6.
That evaluates annotations, so any but `Any` and the plain built-in types are written in quotes.
"""

import functools
import re
from pathlib import Path

_NOT_NEEDED = re.compile(
    r"^from (oarlock_pytorch|typing|collections\.abc)\S* import (\([^)]*\)|.*)\n", re.MULTILINE
)


@functools.cache
def bundle(package: str, *modules: str) -> str:
    folder = Path(__file__).with_name(package)
    texts = ((folder / f"{module}.py").read_text("utf-8") for module in modules)
    return _NOT_NEEDED.sub("", "\n".join(["Any = object", *texts]))
