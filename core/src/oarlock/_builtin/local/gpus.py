"""The GPUs that a local runtime hands out. Each has one name, however a shell spells it."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from oarlock._builtin.local.gpu_tools import Gpu, Process, Tool, installed_tools
from oarlock._model.errors import UnavailableError
from oarlock._supervisor.standalone.files import write_record

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
_RETRY_SECONDS = 15.0
_LOOK_AGAIN_SECONDS = 1.0


class _Found(NamedTuple):
    tool: Tool | None = None
    gpus: Sequence[Gpu] = ()
    problem: str = ""


class Gpus:
    """A GPU's name is its index, or a MIG instance's UUID. `configured` ones replace detection.

    The file `memo` keeps where a shell found the vendor's tool, for a controller with another PATH.
    """

    def __init__(self, configured: Sequence[str] | None, memo: Path) -> None:
        self._memo = memo
        self._configured = configured
        self._detected: _Found | None = None
        self._retry_at = 0.0

    @property
    def names(self) -> Sequence[str]:
        if self._configured is None:
            return [_name(gpu) for gpu in self._found.gpus]
        if all(name.isdigit() for name in self._configured):
            return self._configured
        # One card may be listed under its index and its UUID.
        return [*{(*self._matching(name),) or name: name for name in self._configured}.values()]

    @property
    def problem(self) -> str:
        """Why they could not be counted, if that is so."""
        return self._found.problem if self._configured is None else ""

    @property
    def amd(self) -> bool:
        tool = self._found.tool if self._configured is None else next(iter(self._tools()), None)
        return bool(tool and tool.amd)

    @property
    def variables(self) -> Sequence[str]:
        """Those that choose a process's GPUs here, in the order in which they apply."""
        return (ROCR, HIP, CUDA) if self.amd else (CUDA,)

    def usable(self, shell: Mapping[str, str]) -> Sequence[str]:
        """Detected GPUs are narrowed by the submitting shell; configured ones are not."""
        if self._configured is not None:
            return self.names
        gpus = self._found.gpus
        if not self.amd:
            return [_name(gpu) for gpu in _narrowed(gpus, shell.get(CUDA))]
        # HIP numbers what ROCr has left visible.
        visible = _narrowed(gpus, shell.get(ROCR))
        renumbered = {gpu._replace(card=str(n)): gpu for n, gpu in enumerate(visible)}
        chosen = _narrowed([*renumbered], shell.get(HIP, shell.get(CUDA)))
        return [_name(renumbered[gpu]) for gpu in chosen]

    def environment(self, names: Sequence[str], shell: Mapping[str, str]) -> dict[str, str]:
        """The variables that show a replica just these."""
        if self.amd:
            return dict.fromkeys((HIP, CUDA), ",".join(names))
        # CUDA's indexes are nvidia-smi's only in this order, and without MIG.
        if self._configured is None and (
            shell.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID"
            or any(gpu.parent for gpu in self._found.gpus)
        ):
            uuids = {_name(gpu): gpu.uuid for gpu in self._found.gpus}
            names = [uuids.get(name) or name for name in names]
        return {CUDA: ",".join(names)}

    def spelt(self, word: str) -> Sequence[str]:
        """The names of the GPUs that an index or a UUID stands for."""
        return [name for name in self.names if name == word or self._overlap(name, word)]

    def _overlap(self, name: str, word: str) -> bool:
        if name.isdigit() and word.isdigit():
            return False
        return not set(self._matching(name)).isdisjoint(self._matching(word))

    def users(self) -> dict[str, str]:
        """Who is computing on each GPU now, by its name. Empty if the tool cannot say."""
        tool, found = self._found.tool if self.names else None, dict[str, list[str]]()
        with contextlib.suppress(UnavailableError):
            for process in tool.processes() if tool else ():
                # Which instance of a card a process uses is not reported.
                on = [gpu for gpu in self._found.gpus if process.gpu in (gpu.card, gpu.uuid)]
                for name in self.names:
                    if len(on) == 1 and on[0] in self._matching(name):
                        found.setdefault(name, []).append(_describe(process))
        return {name: " and ".join(users[:3]) for name, users in found.items()}

    @property
    def _found(self) -> _Found:
        """Only a success is remembered for good: the driver may be repaired, or installed."""
        if self._detected is None or (
            not self._detected.gpus and time.monotonic() > self._retry_at
        ):
            tools = self._tools()
            self._detected = _detect(tools)
            self._retry_at = time.monotonic() + (_RETRY_SECONDS if tools else _LOOK_AGAIN_SECONDS)
            if tool := self._detected.tool:
                with contextlib.suppress(OSError):
                    self._memo.parent.mkdir(parents=True, exist_ok=True)
                    write_record(str(self._memo), os.path.dirname(tool.program))
        return self._detected

    def _tools(self) -> list[Tool]:
        folders = os.get_exec_path()
        with contextlib.suppress(OSError):
            folders.append(self._memo.read_text("utf-8"))
        return installed_tools(os.pathsep.join(folders))

    def _matching(self, word: str) -> Sequence[Gpu]:
        return _narrowed(self._found.gpus, word)


def _detect(tools: Sequence[Tool]) -> _Found:
    problem = ""
    for tool in tools:
        try:
            if gpus := tool.gpus():
                return _Found(tool, gpus)
        except UnavailableError as error:
            problem = problem or str(error)
            # With a driver, there are NVIDIA cards, and an integrated AMD one is no substitute.
            if not tool.amd and "communicate with the NVIDIA driver" not in problem:
                break
    return _Found(problem=problem)


def _name(gpu: Gpu) -> str:
    return gpu.uuid if gpu.parent else gpu.card


def _narrowed(gpus: Sequence[Gpu], mask: str | None) -> Sequence[Gpu]:
    """In the mask's order. It names a GPU by its index, or by the start of its UUID."""
    if mask is None:
        return gpus
    chosen: dict[Gpu, None] = {}
    for word in (word.strip().lower() for word in mask.split(",")):
        if word.startswith("-"):  # -1 hides all that follows
            break
        if word.isdecimal():
            named = [gpu for gpu in gpus if gpu.card == str(int(word))]
        else:
            uuids = {uuid for gpu in gpus for uuid in gpu[1:] if uuid.lower().startswith(word)}
            named = [gpu for gpu in gpus if len(uuids) == 1 and word and uuids & {*gpu[1:]}]
        chosen |= dict.fromkeys(named)
    return [*chosen]


def _describe(process: Process) -> str:
    import psutil

    name = process.name.rpartition("/")[2]
    try:
        found = psutil.Process(process.pid)
        return f"{found.username()} ({name or found.name()}, pid {process.pid})"
    except psutil.Error:  # it may be in another container
        return f"{name or 'a process'} (pid {process.pid})"
