"""pytest fixtures for a host that touches nothing of the user's."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import pytest

from oarlock._client.client import Client
from oarlock._model.job import JobStatus
from oarlock.testing._simulation import Simulation
from oarlock.testing._suite import eventually


@pytest.fixture
def scratch_host(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:
    """A client of a new home, with real processes; its jobs are killed afterwards.

    `$OARLOCK_HOME` names the home, so a test can write `config.toml` there or run the command.
    The `python` on the PATH is the one that runs the tests. Every installed plugin is loaded,
    observers included, unless that configuration disables it.
    """
    home = tmp_path / "oarlock-home"
    home.mkdir()
    for name in ("OARLOCK_CONFIG", "OARLOCK_SERVER", "OARLOCK_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OARLOCK_HOME", str(home))
    monkeypatch.setenv("KUBECONFIG", str(home / "no-kubeconfig"))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    with Client(home) as client:
        yield client
        if (home / "oarlock.db").exists():
            live = client.list(statuses=[s for s in JobStatus if not s.final], limit=None)
            for job in live:
                client.stop(job.id, force=True, wait=False)
            for job in live:
                client.wait(job.id, timeout=120)
    with contextlib.suppress(FileNotFoundError), (home / "driver.lock").open() as lock:

        def controller_is_gone() -> bool:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        eventually(controller_is_gone, 60, "the scratch host's controller did not exit")


@pytest.fixture
def simulate(tmp_path: Path) -> Iterator[Callable[..., Simulation]]:
    """Call it with a configuration, and optionally plugins or observers, for a `Simulation`."""
    made: list[Simulation] = []

    def make(
        config: str = "", plugins: Sequence[object] = (), *, observers: Collection[str] = ()
    ) -> Simulation:
        home = tmp_path / f"simulation-{len(made)}"
        made.append(Simulation(home, config, plugins, observers=observers))
        return made[-1]

    yield make
    for simulation in made:
        simulation.close()
