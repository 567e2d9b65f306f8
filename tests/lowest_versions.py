"""Writes pip constraints that pin each dependency to the lowest version that is stated for it.

Two distributions that state different ones make pip fail, as they should agree.
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def pins():
    for folder in (ROOT, ROOT / "core", *ROOT.glob("plugins/*/")):
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        extras = project.get("optional-dependencies", {}).values()
        for requirement in (*project["dependencies"], *(one for many in extras for one in many)):
            if lowest := re.match(r"([\w.-]+)>=([\d.]+)", requirement):
                yield f"{lowest[1]}=={lowest[2]}\n"
            elif not requirement.startswith("oarlock"):
                sys.exit(f"{folder}/pyproject.toml: {requirement} has no lowest version; use >=")


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(sorted(set(pins()))))
