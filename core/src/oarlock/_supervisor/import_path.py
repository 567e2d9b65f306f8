"""Makes a snapshotted job use its snapshot's code, or says where it will not."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote, urlparse

from oarlock._model.spec import JobSpec

# Full paths to code: the program, a script, a folder to change to, or folders to import from.
_CODE_PATHS = re.compile(
    r"""(?:^|\bcd +|\bPYTHONPATH=)["']?([^\s;&|"']+)|(?<![\w./-])(/[^\s;&|"']+\.(?:py|sh))\b"""
)


def into_snapshot(env: Mapping[str, str], original: str, copy: str, since: float) -> dict[str, str]:
    """The search paths of `env` that lead into the `original` folder, leading into its `copy`.

    Links are followed once for all jobs that were submitted at the time `since`, as a sweep's are.
    """

    def moved(entry: str) -> str:
        inner = _once_inside(entry, original, since) if os.path.isabs(entry) else None
        # What the snapshot left out, such as a virtual environment, stays where it is.
        return str(copy / inner) if inner is not None and (copy / inner).exists() else entry

    paths = {name: env[name].split(os.pathsep) for name in ("PYTHONPATH", "PATH") if name in env}
    return {name: os.pathsep.join(map(moved, entries)) for name, entries in paths.items()}


def live_code(spec: JobSpec, shell: Mapping[str, str]) -> Iterator[str]:
    """A warning for each way in which later edits to the project would still reach the job."""
    folder = Path(os.path.realpath(spec.working_dir or "."))
    if not any(folder.iterdir()):  # as on a server, which reads no path that a job names
        return
    project = next((p for p in (folder, *folder.parents) if (p / ".git").exists()), folder)
    edited = "so the job will see later edits to it, and not the snapshot"
    for name, role in spec.roles.items():
        env = {**shell, **spec.env, **role.env}
        entries = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]
        for entry in entries:
            if _inside(folder / entry, folder) is not None:
                continue
            if not os.path.isabs(entry):
                yield f"PYTHONPATH: {entry} is outside the snapshot, so the job will not find it"
            elif _inside(entry, project) is not None:
                yield f"PYTHONPATH: {entry} is outside the working directory, {edited}"
        words = role.command.split() if isinstance(role.command, str) else role.command or ()
        named = ":".join(map("".join, _CODE_PATHS.findall(" ".join(words))))
        for path in filter(os.path.isabs, named.split(":")):
            inner = _inside(path, folder)
            if inner is not None and not any(
                (p / "pyvenv.cfg").exists() for p in Path(path).parents
            ):
                yield f"roles.{name}.command: {path} is a full path, {edited}; write {inner}"
        python = next((w for w in words if re.search(r"(^|/)python[0-9.]*$", w)), "python3")
        found = shutil.which(folder / python if "/" in python else python, path=env.get("PATH"))
        ahead = {os.path.realpath(folder / entry) for entry in entries}
        for source in _editable_sources(found) if found else ():
            if _inside(source, project) is None or ahead & {source, f"{source}/src"}:
                continue
            fix = "" if _inside(source, folder) is None else "; put its packages on PYTHONPATH"
            yield f"{source} is installed in editable mode, {edited}{fix}"


@lru_cache(maxsize=256)
def _once_inside(path: str, folder: str, _since: float) -> Path | None:
    return _inside(path, folder)


def _inside(path: str | Path, folder: str | Path) -> Path | None:
    real, base = Path(os.path.realpath(path)), os.path.realpath(folder)
    return real.relative_to(base) if real.is_relative_to(base) else None


def _editable_sources(python: str | os.PathLike[str]) -> list[str]:
    """Folders that its environment imports in place. Starting it to ask would be slow."""
    prefixes = [Path(python).parent.parent, Path(os.path.expanduser("~/.local"))]
    if (prefixes[0] / "pyvenv.cfg").exists():
        prefixes.pop()
    listed, projects = list[str](), list[str]()
    for site in (site for prefix in prefixes for site in prefix.glob("lib/python3*/*-packages")):
        for file in site.glob("*.pth"):
            lines = file.read_text("utf-8", "replace").splitlines()
            listed += [os.path.realpath(line) for line in lines if os.path.isabs(line)]
        for file in site.glob("*.dist-info/direct_url.json"):
            origin = json.loads(file.read_bytes())
            if origin.get("dir_info", {}).get("editable"):
                projects.append(os.path.realpath(unquote(urlparse(origin["url"]).path)))
    # A project that no .pth file lists is found by an import hook.
    hooked = [p for p in projects if all(_inside(path, p) is None for path in listed)]
    return [*listed, *hooked]
