"""Gives Lightning's Trainer and Fabric the gang's size, wherever the script has left it open.

Variables alone cannot: Trainer multiplies them with the script's own arguments, and Fabric lets
them override those. They serve a Python that skips this code, and are hidden from the rest.
"""

import os
import sys
from typing import Any

from oarlock_pytorch._startup.hooks import argument, count, on_import, settings, watch
from oarlock_pytorch._startup.meetings import in_gang, note_rank, once_per_machine, own_groups

# The (devices, num_nodes) with which the script has spanned the gang, and whether we added to them.
_spanning: "dict[tuple[Any, Any], bool]" = {}
_launches: "list[bool]" = []
_warned: "list[bool]" = []
# By id: trainers that we joined up and that have not trained, with these of their arguments.
_alone: "dict[int, dict[str, Any]]" = {}
_SETUP = ("accelerator", "precision", "plugins", "benchmark", "deterministic")


def _starts_own_ranks() -> bool:
    """As under Kubeflow's operator, where Lightning starts a process for each device."""
    launched = "TORCHELASTIC_ERROR_FILE" in os.environ or "LOCAL_SIZE" in os.environ
    processes = sys.modules.get("multiprocessing")
    spawned = processes is not None and processes.current_process().name != "MainProcess"
    return settings.starts_own_ranks and not launched and not spawned


def _device_count(devices: Any) -> "int | None":
    if isinstance(devices, str):
        devices = devices.strip("[], ").split(",") if "," in devices else int(devices)
    size = devices if isinstance(devices, int) else len(devices)
    return size if size > 0 else None


def _missing(devices: Any, nodes: Any) -> "dict[str, int]":
    """The arguments that complete the script's own. None is one that it left out."""
    if _starts_own_ranks():
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
        local, machines, fits = settings.processes, settings.replicas, True
    else:
        local = count("LOCAL_SIZE") or count("LOCAL_WORLD_SIZE")
        machines = count("CROSS_SIZE") or count("GROUP_WORLD_SIZE")
        if local * machines != count("WORLD_SIZE"):
            return {}
        fits = devices is None or _device_count(devices) in (None, local)
    missing = {}
    if nodes is None and machines > 1 and fits:
        missing["num_nodes"] = machines
    # Left open, `devices` would count all the GPUs that a single process sees.
    several = local > 1 or (missing and not _starts_own_ranks())
    if devices is None and several and (nodes is None or int(nodes) == machines):
        missing["devices"] = local
    return missing


def _size(owner: Any, prefix: str) -> None:
    def before(args: "list[Any]", kwargs: "dict[str, Any]") -> Any:
        hidden: dict[str, str] = {}
        missing: dict[str, int] = {}
        asked: tuple[Any, Any] = (None, None)

        def after(returned: bool, result: Any) -> None:
            os.environ.update(hidden)
            if returned and args[0].world_size > 1:
                _spanning[asked] = bool(missing)
                if missing and kwargs.get("strategy", "auto") == "auto":
                    _remember_if_alone(args[0], devices, kwargs)
            elif returned:
                note_rank("alone " + owner.__name__)

        if len(args) > 1 or (prefix == "LT_" and "LT_CLI_USED" in os.environ):
            return after
        for name, value in settings.lightning_defaults.items():
            if os.environ.get(name) == value:
                hidden[name] = os.environ.pop(name)
        devices = (
            getattr(kwargs.get("strategy"), "parallel_devices", None)
            or kwargs.get("devices")
            or os.environ.get(prefix + "DEVICES")
        )
        devices = None if devices == "auto" else devices
        nodes = kwargs.get("num_nodes") or os.environ.get(prefix + "NUM_NODES")
        asked = (devices and str(devices), nodes)
        # After training, one rank often evaluates by itself, with other arguments than before.
        sized_by_us = asked == (None, None) and any(_spanning.values())
        if not _spanning or asked in _spanning or sized_by_us:
            missing = _missing(devices, nodes)
            kwargs.update(missing)
        return after

    watch(owner, "__init__", before)


def _remember_if_alone(trainer: Any, devices: Any, kwargs: "dict[str, Any]") -> None:
    """Under torchrun it would have run alone, and the script may count on that."""
    on_cpus = type(trainer.accelerator).__name__ == "CPUAccelerator"
    if (on_cpus and own_groups) if devices is None else _device_count(devices) == 1:
        _alone[id(trainer)] = {name: kwargs[name] for name in _SETUP if name in kwargs}


def _evaluates(args: "list[Any]", kwargs: "dict[str, Any]") -> Any:
    """Only training needs the group. Joined up, a script's own shards would be split again."""
    trainer = args[0]
    if id(trainer) not in _alone:
        return None
    plain = next(cls for cls in type(trainer).__mro__[::-1] if cls.__name__ == "Trainer")
    single = plain(devices=1, num_nodes=1, logger=False, **_alone[id(trainer)])
    joined, trainer._accelerator_connector = (
        trainer._accelerator_connector,
        single._accelerator_connector,
    )
    return lambda *_: setattr(trainer, "_accelerator_connector", joined)


def _forgets(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    _alone.pop(id(args[0]), None)


def _fits(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    """The job's own warning comes only at its end, which may be days later."""
    alone = args[0].world_size == 1 and not (_spanning or own_groups)
    if alone and in_gang and count("RANK") == 0 and not _warned:
        _warned.append(True)
        sys.stderr.write(
            "oarlock: warning: this Trainer trains alone, so each rank is a separate copy; "
            "to join them, leave out its devices and num_nodes\n"
        )


def _watch_trainer(module: Any) -> None:
    _size(module.Trainer, "PL_TRAINER_")
    # An id can be used again, by a later trainer.
    for name in ("__init__", "fit"):
        watch(module.Trainer, name, _forgets)
    watch(module.Trainer, "fit", _fits)
    for name in ("predict", "test", "validate"):
        watch(module.Trainer, name, _evaluates)


def _launches_ranks(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    """LOCAL_RANK would tell it that they have been started. It sets the variable again."""
    own = type(args[0].cluster_environment).__name__ == "LightningEnvironment"
    if own and not _launches and _starts_own_ranks() and os.environ.get("LOCAL_RANK") == "0":
        del os.environ["LOCAL_RANK"]
    _launches.append(True)


def _prepares_data(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    trainer = args[0].trainer
    for module in (trainer.datamodule, trainer.lightning_module):
        overridden = module is not None and "DataHooks" not in module.prepare_data.__qualname__
        if overridden and module.prepare_data_per_node:
            once_per_machine("prepare_data")


def _goes_first(args: "list[Any]", kwargs: "dict[str, Any]") -> None:
    if argument(args, kwargs, 1, "local", False):
        once_per_machine("rank_zero_first")


def _watch_fabric(module: Any) -> None:
    _size(module.Fabric, "LT_")
    watch(module.Fabric, "rank_zero_first", _goes_first)


for _name in ("lightning.pytorch", "pytorch_lightning"):
    on_import(_name + ".trainer.trainer", _watch_trainer)
    on_import(
        _name + ".trainer.connectors.data_connector",
        lambda module: watch(module._DataConnector, "prepare_data", _prepares_data),
    )
for _name in ("lightning.fabric", "lightning_fabric"):
    on_import(_name + ".fabric", _watch_fabric)
if settings.starts_own_ranks and settings.given_local_rank:
    for _name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        on_import(
            _name + ".strategies.launchers.subprocess_script",
            lambda module: watch(module._SubprocessScriptLauncher, "launch", _launches_ranks),
        )
