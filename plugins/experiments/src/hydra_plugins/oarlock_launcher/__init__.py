"""`hydra/launcher=oarlock`. Hydra imports this at every start, so Oarlock is imported later."""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

_KEYWORDS = (
    *("runtime", "queue", "priority", "max_parallel", "cpu", "memory", "gpu", "image", "python"),
    *("framework", "replicas", "nnodes", "processes", "env", "expand", "labels", "annotations"),
    *("timeout", "stall_timeout", "pending_timeout", "grace_period", "after", "after_any"),
    *("max_restarts", "max_disruptions", "restart_backoff", "fatal_exit_codes"),
    *("snapshot", "working_dir", "outputs", "options", "warn_signal", "warn_before", "preload"),
)


class OarlockLauncher(Launcher):
    """Runs each of a sweep's jobs through an `Executor`, whose keywords it takes."""

    def __init__(self, **keywords: Any) -> None:
        self._keywords = {
            name: OmegaConf.to_container(value, resolve=True)
            if OmegaConf.is_config(value)
            else value
            for name, value in keywords.items()
        }

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from ._launching import launch

        numbered = dict(enumerate(job_overrides, initial_job_idx))
        return launch(self._context, self._task, self._config, self._keywords, numbered)


# Not a dataclass: jobs get a pickle of the store, and may not have this module.
ConfigStore.instance().store(
    group="hydra/launcher",
    name="oarlock",
    node={
        "_target_": f"{__name__}.{OarlockLauncher.__name__}",
        "name": "${hydra.job.name}",
        **dict.fromkeys(_KEYWORDS),
    },
    provider="oarlock",
)
