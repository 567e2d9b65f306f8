import pytest

from oarlock.testing import Simulation


class Sim(Simulation):
    """A simulation with shorthand for GPU jobs."""

    def submit(self, gpu=0, replicas=1, *, cpu=0, low=None, high=None, user=None, **keys):
        role = {"command": "train", "replicas": replicas, "resources": {"gpu": gpu, "cpu": cpu}}
        role |= {"min_replicas": low, "max_replicas": high}
        if user:
            self.client._connection.user = self.client._connection.host.actor = user
        job = self.client.submit({"roles": {"worker": role}, **keys}).id
        self.settle()
        return job

    def finish(self, job, replica=None, code=0):
        self.cluster.exit(job, replica, code)
        self.settle()

    def __getitem__(self, job):
        return self.client.status(job)

    def statuses(self, *jobs):
        return [str(self[job].status) for job in jobs]

    def size(self, job):
        return len(self.cluster.pods(job))


@pytest.fixture
def simulate(tmp_path):
    made = []

    def make(config="capacity = { gpu = 4, cpu = 8 }", plugins=()):
        made.append(Sim(tmp_path / f"home{len(made)}", config, plugins))
        return made[-1]

    yield make
    for simulation in made:
        simulation.close()


@pytest.fixture
def sim(simulate):
    return simulate()
