"""Asks the vendors' tools which GPUs this machine has, and who is computing on them."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from oarlock._model.errors import UnavailableError

_TIMEOUT_SECONDS = 20
_Answer = TypeVar("_Answer")
_CSV = "--format=csv,noheader"


class Gpu(NamedTuple):
    """A card, or a MIG instance of the one with the index `card` and the UUID `parent`."""

    card: str
    uuid: str = ""
    parent: str = ""


class Process(NamedTuple):
    """`gpu` is an index or a UUID."""

    gpu: str
    pid: int
    name: str = ""


@dataclass(frozen=True)
class Tool:
    """Both methods raise `UnavailableError`, with the tool's own words."""

    program: str
    amd: bool
    _gpus: Callable[[str], list[Gpu]]
    _processes: Callable[[str], list[Process]]

    def gpus(self) -> list[Gpu]:
        return self._ask(self._gpus)

    def processes(self) -> list[Process]:
        return self._ask(self._processes)

    def _ask(self, question: Callable[[str], _Answer]) -> _Answer:
        try:
            return question(self.program)
        except (AttributeError, LookupError, TypeError):
            raise UnavailableError(f"{self.program} answered in an unknown form") from None


def installed_tools(path: str) -> list[Tool]:
    """Those in the folders of `path`, the best first."""
    known = (
        ("nvidia-smi", False, _nvidia_gpus, _nvidia_processes),
        ("amd-smi", True, _amd_gpus, _amd_processes),
        ("rocm-smi", True, _rocm_gpus, _rocm_processes),
    )
    return [
        Tool(os.path.abspath(program), amd, gpus, processes)
        for name, amd, gpus, processes in known
        if (program := shutil.which(name, path=path))
    ]


def _run(*command: str) -> str:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{command[0]} did not answer in {_TIMEOUT_SECONDS}s") from None
    except OSError as error:
        raise UnavailableError(f"{command[0]} cannot be run: {error.strerror}") from None
    said = " ".join(f"{result.stdout} {result.stderr}".split())
    if result.returncode and "No devices were found" not in said:
        raise UnavailableError(f"{command[0]} exited with code {result.returncode}: {said[:300]}")
    return result.stdout


def _json(*command: str) -> Any:
    printed = _run(*command)
    start = re.search(r"^[\[{]", printed, re.MULTILINE)  # warnings may come first
    try:
        return json.JSONDecoder().raw_decode(printed, start.start() if start else 0)[0]
    except ValueError:
        said = " ".join(printed.split())[:300] or "nothing"
        raise UnavailableError(f"{command[0]} printed {said}") from None


def _rows(printed: str, columns: int) -> Iterator[Sequence[str]]:
    for line in printed.splitlines():
        yield [*(cell.strip() for cell in line.split(",", columns - 1)), *[""] * columns][:columns]


def _nvidia_gpus(program: str) -> list[Gpu]:
    rows = _rows(_run(program, "--query-gpu=index,uuid", _CSV), 2)
    cards = [Gpu(index, uuid) for index, uuid in rows if index.isdigit()]
    instances = _mig_instances(program) if cards else {}
    gpus = []
    for whole in cards:
        parts = [Gpu(whole.card, uuid, whole.uuid) for uuid in instances.get(whole.card, ())]
        gpus += parts or [whole]
    return gpus


def _mig_instances(program: str) -> dict[str, list[str]]:
    """UUIDs by card. Only the plain listing has them."""
    instances: dict[str, list[str]] = {}
    card = ""
    for line in _run(program, "-L").splitlines():
        if heading := re.match(r"GPU (\d+):", line):
            card = heading[1]
        elif instance := re.search(r"UUID: (MIG-[^)\s]+)", line):
            instances.setdefault(card, []).append(instance[1])
    return instances


def _nvidia_processes(program: str) -> list[Process]:
    printed = _run(program, "--query-compute-apps=gpu_uuid,pid,process_name", _CSV)
    return [Process(gpu, int(pid), name) for gpu, pid, name in _rows(printed, 3) if pid.isdigit()]


def _amd_entries(program: str, verb: str) -> list[dict[str, Any]]:
    found = _json(program, verb, "--json")
    entries = found.get("gpu_data", [found]) if isinstance(found, dict) else found
    return [entry for entry in entries if isinstance(entry, dict) and "gpu" in entry]


def _amd_gpus(program: str) -> list[Gpu]:
    return [
        Gpu(str(entry["gpu"]), f"GPU-{entry.get('uuid')}")
        for entry in _amd_entries(program, "list")
    ]


def _amd_processes(program: str) -> list[Process]:
    return [
        Process(str(entry["gpu"]), info["pid"], info.get("name", ""))
        for entry in _amd_entries(program, "process")
        for process in entry.get("process_list", ())
        if isinstance(info := process.get("process_info"), dict)  # else it says there is none
    ]


def _rocm_gpus(program: str) -> list[Gpu]:
    cards = _json(program, "--showuniqueid", "--json")
    return [
        Gpu(name[4:], f"GPU-{str(card.get('Unique ID')).removeprefix('0x')}")
        for name, card in cards.items()
        if re.fullmatch(r"card\d+", name)
    ]


def _rocm_processes(program: str) -> list[Process]:
    printed = _run(program, "--showpidgpus")
    found = re.findall(r"PID (\d+) is using [1-9]\d* DRM device\(s\):\s+([\d ]+)", printed)
    return [Process(index, int(pid)) for pid, indexes in found for index in indexes.split()]
