"""Jobs that carry a `script` in their framework's options, in place of a command."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from oarlock._model.errors import InputError
from oarlock._model.spec import JobSpec


def give_arguments(keys: dict[str, Any], arguments: Sequence[str]) -> bool:
    """Add them to the script's. False if the job has no script to take them."""
    table = keys["options"].get(keys["framework"], {})
    has_command = any(role["command"] for role in keys["roles"].values())
    if "script" not in table or (has_command and "arguments" not in table):
        return False
    if not isinstance(earlier := table.get("arguments", ()), list | tuple):
        raise InputError("expected a list", field=f"options.{keys['framework']}.arguments")
    table["arguments"] = [*earlier, *arguments]
    return True


def options_left_behind(spec: JobSpec, runtime: str, runtimes: Container[str]) -> Iterator[str]:
    """A script was written for one scheduler, so its author is told what another ignores."""
    if "script" not in spec.options.get(spec.framework, {}):
        return
    for name, table in spec.options.items():
        if name != runtime and name in runtimes and table:
            named = ", ".join(_named(key, value) for key, value in table.items())
            yield f"options.{name}: does not apply on a {runtime} runtime: {named}"


def _named(key: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return f"{key}={value}" if isinstance(value, str) else key
