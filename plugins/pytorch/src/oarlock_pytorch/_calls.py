"""Finds the launchers that a command calls, and the options that it gives them."""

import functools
import re
from collections.abc import Mapping, Sequence
from posixpath import basename
from typing import Literal, NamedTuple, TypeAlias

from oarlock_pytorch._shell import Command, Word, ends_search, simple_commands

Launcher: TypeAlias = Literal["torchrun", "accelerate", "fabric", "deepspeed"]

_PROGRAMS: Mapping[tuple[str, ...], Launcher] = {
    ("torchrun",): "torchrun",
    ("accelerate", "launch"): "accelerate",
    ("accelerate-launch",): "accelerate",
    ("fabric", "run", "model"): "fabric",
    ("fabric", "run"): "fabric",
    ("lightning", "run", "model"): "fabric",
    ("deepspeed",): "deepspeed",
}
_MODULES: Mapping[str, Launcher] = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
# The options that take no value, in any of the launchers.
_SWITCH = re.compile(
    r"m|module|q|quiet|debug|standalone|run-path|virtual-local-rank|cpu|multi-gpu|tpu|ipex"
    r"|same-network|force-multi|save-pid|bind-cores-to-rank|enable-cpu-affinity|downcast-bf16"
    r"|tpu-cluster|tpu-use-sudo|fp8-use-autocast-during-eval|(no|use|dynamo-use)-.*"
)
_FABRIC = ("devices", "num-nodes", "node-rank")
_SYNONYMS = {"num-accelerators": "num-gpus", "H": "hostfile", "i": "include", "e": "exclude"}


class Call(NamedTuple):
    """`options` are spelt with dashes. An option placed before `script` outranks them."""

    launcher: Launcher
    options: Mapping[str, str]
    script: Word | None


@functools.lru_cache(maxsize=64)  # asked again for each replica
def calls(command: Command) -> tuple[Call, ...]:
    return tuple(call for words in simple_commands(command) if (call := call_in(words)))


def call_in(words: Sequence[Word]) -> Call | None:
    """The launcher that one simple command runs, also after a prefix such as `uv run`."""
    texts = [word.text for word in words]
    for at, text in enumerate(texts):
        if found := _launcher_at(texts[at : at + 4]):
            call = _read(found[0], words[at + found[1] :])
            if _launches(call, texts[at - 1] if at else ""):
                return call
        if ends_search(text):
            break
    return None


def number(text: str) -> int | None:
    """None for a value that is known only later, such as `auto` or `$N`."""
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def _launcher_at(texts: Sequence[str]) -> tuple[Launcher, int] | None:
    """The launcher that these words start with, and how many of them name it."""
    for name, launcher in _PROGRAMS.items():
        if (basename(texts[0]), *texts[1 : len(name)]) == name and len(texts) > len(name):
            return launcher, len(name)
    length = 2 if texts[0] == "-m" and len(texts) > 1 else 1
    module = _MODULES.get(texts[length - 1].removeprefix("-m"))
    return (module, length) if module else None


def _read(launcher: Launcher, words: Sequence[Word]) -> Call:
    options: dict[str, str] = {}
    script, rest = None, iter(words)
    for word in rest:
        if not word.text.startswith("-") or word.text == "--":
            script = script or word
            if launcher != "fabric" or word.text == "--":  # it takes options after the script too
                break
            continue
        name, equals, value = word.text.lstrip("-").partition("=")
        name = name.replace("_", "-")
        # --nproc-per-node is often abbreviated.
        name = "nproc-per-node" if name.startswith("nproc") else _SYNONYMS.get(name, name)
        if not equals and not _SWITCH.fullmatch(name) and not (script and name not in _FABRIC):
            value = next(rest, word).text
        options[name] = value
    return Call(launcher, options, script)


def _launches(call: Call, before: str) -> bool:
    if call.launcher == "accelerate":  # told to start one process, it only passes on settings
        machines = call.options.get("num-machines", "1")
        return (call.options.get("num-processes"), machines) != ("1", "1")
    if call.launcher == "deepspeed":  # also a common name for an environment, extra or strategy
        is_value = before.startswith("-") and before != "--" and not before.startswith("--no-")
        script = call.script.text if call.script else ""
        runs = script.endswith(".py") or script.startswith("$")
        return not is_value and (runs or bool(call.options.keys() & {"module", "no-python"}))
    return True
