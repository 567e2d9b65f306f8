"""Lets MkDocs build the manual from pages that are written to be read as plain files.

The navigation comes from docs/index.md. A file or folder outside docs/ that a page links to
becomes a page under repository/, because the project has no public address to link to instead.
"""

import logging
import posixpath
import re
import subprocess
from collections import deque
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
# Code comes first in the pattern, so that what looks like a link inside it is left alone.
LINK = re.compile(r"(?P<ticks>`+).*?(?P=ticks)|(?<=\]\()(?P<path>[^\s():#]+)(?=[#)])", re.DOTALL)
CONTENTS = re.compile(r"^## (.+)|^ *- \[(.+?)\]\(([^)#]+)\)", re.MULTILINE)
LOADED_FROM_OUTSIDE = re.compile(r"<(?:script|link|img)\b[^>]*\b(?:src|href)=\"((?:\w+:)?//[^\"]*)")
# A larger folder is only listed, or one link would put all of the source on the site.
MAX_FOLDER_SIZE = 100
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"

log = logging.getLogger("mkdocs.hooks")


def on_config(config: MkDocsConfig) -> None:
    """Each heading of the index is a section, and each item that starts with a link is a page."""
    config.nav = [{"Contents": "index.md"}]
    pages: list[dict[str, str]] = []
    for section, title, target in CONTENTS.findall((ROOT / "docs/index.md").read_text("utf-8")):
        if section:
            config.nav.append({section: (pages := [])})
        else:
            pages.append({title: site_path(posixpath.normpath(f"docs/{target}"))})


def on_files(files: Files, config: MkDocsConfig) -> None:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.check_output(command, cwd=ROOT, encoding="utf-8").split("\0")
    tracked = {path for path in listed if (ROOT / path).is_file()}
    known = tracked | {str(folder) for path in tracked for folder in Path(path).parents[:-1]}
    waiting = deque((f"docs/{file.src_uri}", file) for file in files.documentation_pages())
    while waiting:
        path, file = waiting.popleft()
        file.content_string, targets = relinked(file.content_string, path, known)
        for target in sorted(targets):
            if not target.startswith("docs/") and site_path(target) not in files.src_uris:
                files.append(added := generated(target, known, config))
                if added.is_documentation_page():
                    waiting.append((target, added))


def on_post_page(output: str, page: Page, config: MkDocsConfig) -> None:
    for address in LOADED_FROM_OUTSIDE.findall(output):
        log.warning("%s loads %s from another host", page.file.src_uri, address)


def site_path(path: str) -> str:
    """Where a path of the repository is among the site's sources."""
    if path == "docs":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path}" + ("" if path.endswith(".md") or is_binary(path) else ".md")


def is_binary(path: str) -> bool:
    return (ROOT / path).is_file() and b"\0" in (ROOT / path).read_bytes()


def relinked(text: str, path: str, known: set[str]) -> tuple[str, set[str]]:
    """The text with its links as the site needs them, and the paths that they lead to."""
    targets = set()

    def replace(found: re.Match[str]) -> str:
        if not found["path"]:
            return found[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), found["path"]))
        if target not in known:
            log.warning("%s links to %s, which is not in the repository", path, found["path"])
            return found[0]
        targets.add(target)
        return posixpath.relpath(site_path(target), posixpath.dirname(site_path(path)) or ".")

    return LINK.sub(replace, text), targets


def generated(path: str, known: set[str], config: MkDocsConfig) -> File:
    source = ROOT / path
    content: str | bytes
    if source.is_dir():
        names = sorted(Path(one).name for one in known if posixpath.dirname(one) == path)
        if sum(one.startswith(f"{path}/") for one in known) <= MAX_FOLDER_SIZE:
            lines = [f"- [`{name}`]({source.name}/{name})" for name in names]
        else:
            lines = ["Read this folder in your clone. It holds:", "", *(f"- `{n}`" for n in names)]
        content = f"{UNSEARCHED}# `{path}`\n\n" + "\n".join(lines)
    elif is_binary(path):
        content = source.read_bytes()
    elif source.suffix == ".md":
        content = source.read_text("utf-8")
    else:
        text = source.read_text("utf-8")
        fence = max(["``", *re.findall("`+", text)], key=len) + "`"
        content = f"{UNSEARCHED}# `{path}`\n\n{fence}{source.suffix[1:]}\n{text}\n{fence}\n"
    inclusion = InclusionLevel.NOT_IN_NAV
    return File.generated(config, site_path(path), content=content, inclusion=inclusion)
