"""Runs one batch of a Hydra sweep. Hydra does not import modules whose names begin with _."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import (
    JobReturn,
    JobStatus,
    configure_log,
    filter_overrides,
    run_job,
    setup_globals,
)
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from oarlock import Client, NotFoundError, OarlockError, unpack_files
from oarlock_experiments import Executor, JobFuture

_log = logging.getLogger(__name__)
# In a job's output folder, it stands in for `hydra.sweep.dir`.
_SWEEP_DIR = "hydra"


def launch(
    context: HydraContext,
    task: TaskFunction,
    config: DictConfig,
    keywords: Mapping[str, Any],
    overrides: Mapping[int, Sequence[str]],
) -> list[JobReturn]:
    """`overrides` has each job's, by its number."""
    setup_globals()
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    # Before the jobs are composed, so that they all get this value of ${now:...}.
    _sweep_dir(config).mkdir(parents=True, exist_ok=True)
    configs = [_compose(context, config, number, given) for number, given in overrides.items()]
    with Executor(**keywords) as executor:
        run = _job_function(context, task, in_place=executor.in_place)
        futures = dict(zip(executor.submit_all(run, configs), configs, strict=True))
        _log.info("Launching %d jobs with Oarlock", len(futures))
        for future, (number, given) in zip(futures, overrides.items(), strict=True):
            _log.info("\t#%d : %s (%s)", number, " ".join(filter_overrides(given)), future.job_id)
        for ended in as_completed(futures):
            if not executor.in_place:
                assert isinstance(ended, JobFuture)
                _copy_home(executor.client, ended.job_id, _sweep_dir(futures[ended]))
    return [_returned(future, composed) for future, composed in futures.items()]


def _sweep_dir(config: DictConfig) -> Path:
    return Path(str(config.hydra.sweep.dir)).absolute()


def _compose(
    context: HydraContext, config: DictConfig, number: int, overrides: Sequence[str]
) -> DictConfig:
    composed = context.config_loader.load_sweep_config(config, [*overrides])
    with open_dict(composed):
        composed.hydra.job.num = number
    return composed


def _job_function(
    context: HydraContext, task: TaskFunction, *, in_place: bool
) -> Callable[[DictConfig], JobReturn]:
    """It is pickled by value, so a job needs Hydra but not Oarlock."""
    state = Singleton.get_state()

    def run(config: DictConfig) -> JobReturn:
        Singleton.set_state(state)
        setup_globals()
        with read_write(config.hydra), open_dict(config.hydra), read_write(config.hydra.runtime):
            config.hydra.job.id = os.environ["OARLOCK_JOB_ID"]
            if not in_place:
                config.hydra.sweep.dir = os.path.join(os.environ["OARLOCK_OUTPUT_DIR"], _SWEEP_DIR)
            elif os.getcwd() != (start := config.hydra.runtime.cwd):  # it has a `working_dir`
                config.hydra.sweep.dir = os.path.join(start, config.hydra.sweep.dir)
            config.hydra.runtime.cwd = os.getcwd()
        returned = run_job(
            task_function=task,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
            hydra_context=context,
        )
        _ = returned.return_value  # raises the task's exception, so that the job fails too
        return returned

    return run


def _copy_home(client: Client, job_id: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        unpack_files(client.read_files(job_id, _SWEEP_DIR), folder)
    except NotFoundError as error:
        _log.warning("Job %s has no Hydra output to copy: %s", job_id, error)
    except (OarlockError, OSError) as error:
        again = f"oarlock cp {job_id}:{_SWEEP_DIR} DESTINATION"
        _log.warning("Could not copy the output of job %s: %s; try %s", job_id, error, again)


def _returned(future: JobFuture[JobReturn], config: DictConfig) -> JobReturn:
    if (error := future.exception()) is None:
        return _as_seen_from_here(future.result(), config)
    with open_dict(config):
        config.hydra.job.id = future.job_id
    failed = JobReturn(
        overrides=[*config.hydra.overrides.task],
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    failed.return_value = error
    return failed


def _as_seen_from_here(returned: JobReturn, config: DictConfig) -> JobReturn:
    """Sweepers look for a job's files by these paths."""
    assert returned.hydra_cfg is not None
    hydra, folder = returned.hydra_cfg.hydra, _sweep_dir(config)
    if hydra.runtime.cwd != config.hydra.runtime.cwd:
        output = str(folder / os.path.relpath(hydra.runtime.output_dir, hydra.sweep.dir))
        moved = returned.working_dir != hydra.runtime.cwd
        returned.working_dir = output if moved else config.hydra.runtime.cwd
        with read_write(hydra.runtime), read_write(hydra.sweep):
            hydra.runtime.output_dir, hydra.sweep.dir = output, str(folder)
            hydra.runtime.cwd = config.hydra.runtime.cwd
    return returned
