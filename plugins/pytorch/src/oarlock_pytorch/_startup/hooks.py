"""Runs code when a library is imported, and around its functions. Its errors are ignored."""

import os
import sys
from collections.abc import Callable
from typing import Any

# Given by `source`, and by Oarlock.
SETTINGS: "dict[str, Any]"
report: "Callable[[str], None]"


class Settings:
    attempt: int
    replicas: int
    processes: int
    has_gpus: bool
    shares_machine: bool
    starts_own_ranks: bool
    given_local_rank: bool
    lightning_defaults: "dict[str, str]"

    def __init__(self, values: "dict[str, Any]") -> None:
        vars(self).update(values)


settings = Settings(SETTINGS)  # noqa: F821
_report_file = os.environ.get("OARLOCK_REPORT_FILE", "")
_noted: "set[str]" = set()
_before_import: "dict[str, Callable[[], None]]" = {}
_on_import: "dict[str, list[Callable[[Any], object]]]" = {}


def note(fact: str) -> None:
    """Report it, unless another process of the replica has."""
    if fact in _noted:
        return
    _noted.add(fact)
    line = f"{settings.attempt} {fact}"
    if line not in (quietly(_reported) or ()):
        report(line)  # noqa: F821


def _reported() -> "list[str]":
    with open(_report_file, "rb") as file:
        return file.read().decode("utf-8", "replace").splitlines()


def quietly(function: "Callable[..., Any]", *args: Any) -> Any:
    try:
        return function(*args)
    except Exception:
        return None


def count(variable: str) -> int:
    """0 if it is not set."""
    return quietly(int, os.environ.get(variable)) or 0


def watch(owner: Any, name: str, before: "Callable[[list[Any], dict[str, Any]], Any]") -> None:
    """Call `before` with each call's arguments, which it may change.

    It may return a function, which is then called with whether the call returned, and with what.
    """
    original = getattr(owner, name, None)
    if original is None:
        return

    def watched(*given: Any, **kwargs: Any) -> Any:
        args, returned, result = list(given), False, None
        after = quietly(before, args, kwargs)
        try:
            result = original(*args, **kwargs)
            returned = True
            return result
        finally:
            if after:
                quietly(after, returned, result)

    # As functools.wraps, whose import would cost every Python more than all of this code.
    for key in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        if hasattr(original, key):
            setattr(watched, key, getattr(original, key))
    vars(watched).update(getattr(original, "__dict__", {}), __wrapped__=original)
    if owner is os:  # or pickle would look for it in `posix`, and find the original
        watched.__module__ = "os"
        if original in os.supports_fd:
            os.supports_fd.add(watched)
    setattr(owner, name, watched)


def argument(args: "list[Any]", kwargs: "dict[str, Any]", at: int, name: str, default: Any) -> Any:
    return args[at] if len(args) > at else kwargs.get(name, default)


def on_import(name: str, callback: "Callable[[Any], object]") -> None:
    if name in sys.modules:
        quietly(callback, sys.modules[name])
    else:
        _on_import.setdefault(name, []).append(callback)


def defer(code: str, *packages: str) -> None:
    """Run it just before the first of the packages is imported. Most Pythons never compile it."""
    pending = [code]

    def run() -> None:
        if pending:
            exec(pending.pop(), globals())

    _before_import.update(dict.fromkeys(packages, run))
    if not sys.modules.keys().isdisjoint(packages):
        quietly(run)


class _Finder:
    """Finds nothing itself. It has the usual loader call back once the module has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in _before_import:
            quietly(_before_import.pop(name))
        if name not in _on_import:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                quietly(_call_back, spec.loader)
                return spec
        return None


def _call_back(loader: Any) -> None:
    run = loader.exec_module

    def exec_module(module: Any) -> None:
        vars(loader).pop("exec_module", None)
        run(module)
        for callback in _on_import.pop(module.__name__, ()):
            quietly(callback, module)

    if not isinstance(loader, type):  # a class would be the loader of other modules too
        loader.exec_module = exec_module


sys.meta_path.insert(0, _Finder())
