"""Tells whether a file that a job missed is one that its snapshot left out."""

import os
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_QUOTED = re.compile(r"""(?<!\w)'([^']+)'|"([^"]+)\"""")
_BARE = re.compile(r"[\w./-]*\w[\w./-]*")
_MODULE = re.compile(r"No module named '([\w.]+)'")


def explain_omission(error: str, archive: Path, original: str | None) -> str:
    """Empty unless `error` names such a file. A server's job has no `original` folder at hand."""
    try:
        with tarfile.open(archive, "r:gz") as tar:
            members = {os.path.normpath(member.name): member for member in tar}
    except (OSError, tarfile.TarError):
        return ""
    uploaded = original is None or Path(original).parent == archive.parent
    for path in _paths(error):
        absent, link = _first_absent(path, members)
        if link and os.path.isabs(link.linkname):
            if uploaded or os.path.exists(os.path.join(original or "", path)):
                return f"{link.name} is a link to {link.linkname}, which the snapshot does not hold"
        elif not absent:
            continue
        elif uploaded:
            if f"'{path}'" in error and not _MODULE.search(error):
                return f"the job's snapshot has no {absent}; an ignore file may have left it out"
        elif not os.path.exists(os.path.join(original or "", path)):
            continue
        elif absent == "..":
            return f"{path} is outside the working directory, so the snapshot left it out"
        else:
            pattern = f"!{link.linkname if link else absent}"
            return (
                f"the snapshot left out {absent}; if it is ignored, add {pattern} to "
                ".oarlockignore, or give its full path"
            )
    return ""


def _paths(error: str) -> Iterator[str]:
    """Each piece of the message that may be a path in the working directory."""
    for module in _MODULE.findall(error):
        yield from (module.replace(".", "/") + suffix for suffix in (".py", ""))
    quoted = [single or double for single, double in _QUOTED.findall(error)]
    for text in quoted or _BARE.findall(error):
        path = os.path.normpath(text.partition("/code/")[2] if os.path.isabs(text) else text)
        if path != "." and "\0" not in path:
            yield path


def _first_absent(
    path: str, members: Mapping[str, tarfile.TarInfo]
) -> tuple[str, tarfile.TarInfo | None]:
    """The first part of `path` that the snapshot lacks, and the link that led there, if any."""
    parts = path.split("/")
    for count in range(1, len(parts) + 1):
        name = "/".join(parts[:count])
        member = members.get(name)
        if member is None:
            return name, None
        if member.issym():
            target = os.path.normpath(os.path.join(os.path.dirname(name), member.linkname))
            return ("", None) if target in members else (target, member)
    return "", None
