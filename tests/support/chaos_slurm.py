"""The chaos round on Slurm, where connections and our processes on the cluster are killed too."""

import contextlib
from pathlib import Path

import psutil

from chaos import Round
from chaos_checks import QUEUE_MAX, Audit
from slurm_lab import processes


class SlurmAudit(Audit):
    capacity = sum(QUEUE_MAX.values())

    def _present(self):
        found = set()
        for process in processes("chaos_replica.py"):
            with contextlib.suppress(psutil.Error):
                found.add(process.environ().get("OARLOCK_JOB_ID"))
        return found

    def _lost_its_supervisor(self, start):
        """When an agent or a task is killed, Slurm kills the supervisors."""
        return (start.job, f"attempt-{start.attempt}") in self.lost_supervisors


class SlurmRound(Round):
    """The scratch folder must be one that the nodes see. Agents and tasks count as supervisors."""

    odds = 0.08

    def __init__(self, oarlock, seed, slurm):
        super().__init__(oarlock, seed)
        self.audit = SlurmAudit(oarlock, None)
        self._slurm = slurm

    def _configure(self):
        super()._configure()
        queues = (
            f'[queues.{q}]\nruntime = "hpc"\nmax = {{ gpu = {n} }}\n' for q, n in QUEUE_MAX.items()
        )
        self._slurm.configure("".join(queues))
        for folder in (self.oarlock.folder, self.oarlock.folder / "alive"):
            folder.chmod(0o777)

    def _kinds(self):
        return 4

    def _victims(self):
        """The namespace holds only this round's processes."""
        return {
            "controller": super()._victims()["controller"],
            "connection": [*processes("ssh: ", "[mux]"), *processes("exec(sys.stdin")],
            "supervisor": [*processes("-IS", "agent.zip"), *processes("-IS", "supervisor.zip")],
        }

    def _kill(self, kind, process):
        with contextlib.suppress(psutil.Error):
            allocation = Path(process.cwd()) if kind == "supervisor" else None
            process.kill()
            self._count(kind)
            if allocation:
                self.audit.supervisor_kills += 1
                names = (path.name for path in allocation.glob("attempt-*"))
                latest = max(names, key=lambda name: (len(name), name), default="")
                self.audit.lost_supervisors.add((allocation.parent.name, latest))
