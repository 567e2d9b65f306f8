import argparse
import difflib
import sys

from tools.reference import commands, keys, python_api
from tools.reference.first_party import ROOT, load_plugins

FOLDER = ROOT / "docs/reference"
REGENERATE = "python -m tools.reference"


def main() -> int:
    parser = argparse.ArgumentParser(REGENERATE, description="Write docs/reference from the code.")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if it differs")
    check = parser.parse_args().check
    registry = load_plugins()
    pages = {
        "commands.md": commands.page(registry),
        "job-file.md": keys.job_file_page(registry),
        "configuration.md": keys.configuration_page(registry),
        "python.md": python_api.page(),
    }
    problems = []
    for name, page in pages.items():
        problems += [f"{what} has no description; write one in the source" for what in page.missing]
        path = FOLDER / name
        text = f"<!-- Do not edit. `{REGENERATE}` writes this page from the code. -->\n\n{page}"
        if not check:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif text != (old := path.read_text(encoding="utf-8") if path.exists() else ""):
            changes = difflib.unified_diff(old.splitlines(), text.splitlines(), n=0, lineterm="")
            problems += [f"docs/reference/{name} is out of date; run `{REGENERATE}`"]
            problems += list(changes)[2:20]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


sys.exit(main())
