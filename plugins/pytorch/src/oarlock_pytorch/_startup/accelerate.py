"""Has Accelerate, and so Transformers' Trainer, train as one group on CPUs as it does on GPUs."""

import os
import sys
from typing import Any

from oarlock_pytorch._startup.hooks import argument, count, note, on_import, settings, watch
from oarlock_pytorch._startup.meetings import held_meetings, note_rank, once_per_machine

_USE_CPU = "ACCELERATE_USE_CPU"
_execve = getattr(os.execve, "__wrapped__", os.execve)  # what it starts here is observed too


def _is_on(variable: str, default: str = "") -> bool:
    return os.environ.get(variable, default).lower() in ("1", "true", "yes", "on", "y", "t")


def _watch_state(module: Any) -> None:
    def starts(args: "list[Any]", kwargs: "dict[str, Any]") -> Any:
        state = args[0]
        if state._shared_state:
            return None

        def started(returned: bool, result: Any) -> None:
            # Without a device for it, it forms a group and then trains as if there were none.
            met = held_meetings.pop()
            if returned and state.num_processes == 1:
                note_rank("alone Accelerate")
            elif met:
                note("met")

        # Only the process can tell that it has no GPU: a pod may get one that the job never names.
        if (
            count("WORLD_SIZE") > 1
            and "LOCAL_RANK" in os.environ
            and _is_on(_USE_CPU, "true")
            and not (settings.has_gpus or _is_on("ACCELERATE_USE_DEEPSPEED"))
            and "torch_xla" not in sys.modules
            and state.default_device.type == "cpu"
        ):
            os.environ[_USE_CPU] = "true"
            del args[1:2]
            kwargs["cpu"] = True
        held_meetings.append([])
        return started

    watch(module.PartialState, "__init__", starts)
    watch(
        module.PartialState,
        "local_main_process_first",
        lambda *_: once_per_machine("main_process_first"),
    )


def _main_process_first(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    if argument(args, kwargs, 1, "local", True):
        once_per_machine("main_process_first")


def _launches_one(args: "list[Any]", kwargs: "dict[str, Any]") -> Any:
    """Without several GPUs, `accelerate launch` starts one process, whatever it was asked for.

    Once it has put its settings into variables, it is replaced by torchrun, or by the script if
    this process is a rank already.
    """
    options = args[0]
    asked = (options.num_processes or 1) // options.num_machines
    is_rank = "LOCAL_RANK" in os.environ and (count("WORLD_SIZE") > 1 or asked <= 1)
    if count("LOCAL_WORLD_SIZE") > 1 and "TORCHELASTIC_ERROR_FILE" not in os.environ:
        is_rank = False  # launcher = "none": the variables describe the first of several
    if "num_processes" not in getattr(options, "nondefault", ()):
        asked = max(asked, count("PET_NPROC_PER_NODE"))
    elif options.num_processes == 1 and not is_rank:
        return None
    if options.mpirun_hostfile:
        return None

    def replace(returned: bool, result: Any) -> None:
        import re
        import shutil

        command, env = result
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            env[name] = os.environ[name]
        if env.get(_USE_CPU) == "False" and _USE_CPU not in os.environ:
            del env[_USE_CPU]
        if not is_rank:
            env["PET_NPROC_PER_NODE"] = str(max(asked, 1))
            arguments = [re.sub(r"\$(?=\$|\{?local_rank)", "$$", word) for word in command]
            command = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--"]
            command += arguments
        sys.stdout.flush()
        sys.stderr.flush()
        _execve(shutil.which(command[0]) or command[0], command, env)

    return replace


on_import("accelerate.state", _watch_state)
on_import(
    "accelerate.utils.launch",
    lambda module: watch(module, "prepare_simple_launcher_cmd_env", _launches_one),
)
on_import(
    "transformers.training_args",
    lambda module: watch(module.TrainingArguments, "main_process_first", _main_process_first),
)
