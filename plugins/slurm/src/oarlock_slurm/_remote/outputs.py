"""A job's `outputs`: from its working directory to its output folder, and back."""

import contextlib
import filecmp
import os
import shutil
import threading
from typing import Any

from . import records
from .slurm import NoAnswerError, RefusedError

_ANSWER_SECONDS = 5
_copies: "dict[str, tuple[threading.Thread, dict[str, Any]]]" = {}


def working_dir(plan: "dict[str, Any]") -> str:
    """The nodes may not see a folder that the login node has, such as its /tmp."""
    absent = plan["in_place"] and not os.path.isdir(plan["cwd"])
    return str(os.path.dirname(plan["folder"]) if absent else plan["cwd"])


def keep(plan: "dict[str, Any]") -> "dict[str, Any]":
    """Returns the names that are `missing`, and the `problem` if some could not be kept."""
    missing, problem, cwd = [], "", working_dir(plan)
    for name in plan["outputs"]:
        source, target = f"{cwd}/{name}", f"{plan['output']}/{name}"
        try:
            if os.path.isdir(source) or os.path.isfile(source):
                # In a snapshot, no other job will write to these files.
                copy_into(source, target, link=not plan["in_place"])
            elif not os.path.lexists(target):
                missing.append(name)
        except OSError as error:
            problem = problem or f"{error.strerror or error}; they are in {source}"
    return {"missing": missing, "problem": problem}


def keep_later(folder: str) -> "dict[str, Any]":
    """For an agent that could not. A long copy goes on between the host's calls."""
    if folder not in _copies:
        plan = records.read(f"{folder}/plan.json")
        if not plan:
            return {"missing": [], "problem": f"{folder} has been removed"}
        kept = {"missing": [], "problem": f"they could not be copied from {working_dir(plan)}"}
        _copies[folder] = threading.Thread(target=lambda: kept.update(keep(plan))), kept
        _copies[folder][0].start()
    copier = _copies[folder][0]
    copier.join(_ANSWER_SECONDS)
    if copier.is_alive():
        raise NoAnswerError("its outputs are still being copied")
    return _copies.pop(folder)[1]


def restore(plan: "dict[str, Any]", code: str) -> None:
    """For a job that resumes another's work."""
    for name in plan["outputs"] if plan["resumes"] else ():
        if os.path.exists(f"{plan['output']}/{name}"):
            copy_into(f"{plan['output']}/{name}", f"{code}/{name}", link=False)


def restore_in_place(plan: "dict[str, Any]") -> None:
    """Once for each job. Another run in that folder may have left its own checkpoint there."""
    job, cwd = os.path.dirname(plan["folder"]), working_dir(plan)
    if "restored" in records.names(job):
        return
    for name in plan["outputs"]:
        kept = _files(plan["output"], name)
        newest = max((os.lstat(path).st_mtime for path in kept.values()), default=float("inf"))
        for relative, path in _files(cwd, name).items():
            copy = kept.get(relative)
            if not filecmp.cmp(path, copy) if copy else os.lstat(path).st_mtime > newest:
                changed = f"{path} has changed since the job that it resumes"
                raise RefusedError(f"{changed}; move {name} aside, or rerun with --snapshot")
    restore(plan, cwd)
    records.write(f"{job}/restored", True)


def _files(folder: str, name: str) -> "dict[str, str]":
    top = f"{folder}/{name}"
    paths = [top, *(f"{parent}/{one}" for parent, _, names in os.walk(top) for one in names)]
    return {path[len(folder) :]: path for path in paths if os.path.isfile(path)}


def copy_into(source: str, target: str, *, link: bool) -> None:
    """Copy a file or merge a folder. With `link`, files are shared where that is possible."""
    if os.path.exists(target) and os.path.samefile(source, target):
        return
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if os.path.isdir(source):
        _copy_folder(source, target, os.path.realpath(target), link)
    else:
        _copy_file(os.path.realpath(source), target, link)


def _copy_folder(source: str, target: str, top: str, link: bool) -> None:
    if os.path.islink(target) or os.path.isfile(target):
        os.unlink(target)
    os.makedirs(target, exist_ok=True)
    for entry in list(os.scandir(source)):
        if entry.is_symlink() or entry.is_file():
            _copy_file(entry.path, f"{target}/{entry.name}", link)
        elif entry.is_dir() and os.path.realpath(entry.path) != top:  # it may hold the target
            _copy_folder(entry.path, f"{target}/{entry.name}", top, link)


def _copy_file(source: str, target: str, link: bool) -> None:
    if os.path.isdir(target) and not os.path.islink(target):
        shutil.rmtree(target)
    partial = f"{os.path.dirname(target)}/.oarlock-{os.urandom(4).hex()}"
    try:
        if link:
            with contextlib.suppress(OSError):  # not every file system has hard links
                os.link(source, partial, follow_symlinks=False)
        if not os.path.lexists(partial):
            shutil.copy2(source, partial, follow_symlinks=False)
        os.rename(partial, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
