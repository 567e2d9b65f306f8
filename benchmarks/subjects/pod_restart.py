"""From a pod's crash to the first line of the next attempt, against creating its pods afresh.

The gang has two pods, and each notes the time as its command starts; the later one counts.
The baseline gives `kubectl create` the objects that `--dry-run` prints.
"""

import os
import time
from collections.abc import Iterator

from harness import Bench, Result, Scratch, until
from subjects.cluster import kubectl

_CONFIG = """
default_runtime = "prod"
[runtimes.prod]
type = "kubernetes"
kubeconfig = "{LAB_KUBECONFIG}"
image = "{LAB_IMAGE}"
gang_scheduler = "none"
"""
_JOB = """
snapshot = false
max_restarts = 1
restart_backoff = 0
options.kubernetes.volumes = [{{ path = "/times", host_path = "{folder}" }}]
[roles.worker]
replicas = 2
command = '''
date +%s.%N >>/times/started-$OARLOCK_ATTEMPT
[ $OARLOCK_INDEX$OARLOCK_ATTEMPT = 11 ] || exec sleep 600
until [ -e /times/crash ]; do sleep 0.05; done
date +%s.%N >/times/crashed; exit 1'''
"""


def measure(bench: Bench) -> Iterator[Result]:
    scratch = bench.scratch(_CONFIG.format_map(os.environ))
    gang = Gang(scratch)
    restart, afresh = bench.medians(gang.restart, gang.afresh)
    yield Result("A pod's crash to the next first line", restart, afresh, "new pods", 1.5)


class Gang:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._times = scratch.folder / "times"
        self._times.mkdir()
        (scratch.folder / "job.toml").write_text(_JOB.format(folder=self._times))

    def restart(self) -> float:
        job = self._scratch.oarlock("submit", "job.toml").strip()
        until(lambda: self._scratch.json("status", job)["status"] == "running", "the gang")
        time.sleep(2)  # as in a job that has run for long
        (self._times / "crash").touch()
        seconds = self._started(2) - float((self._times / "crashed").read_text())
        self._scratch.oarlock("delete", job)
        self._clear()
        return seconds

    def afresh(self) -> float:
        objects = self._scratch.oarlock("submit", "job.toml", "--dry-run")
        began = time.time()
        kubectl("create", "--validate=false", "-f", "-", text=objects)
        seconds = self._started(1) - began
        kubectl("delete", "--grace-period=1", "-f", "-", text=objects)
        self._clear()
        return seconds

    def _started(self, attempt: int) -> float:
        path = self._times / f"started-{attempt}"
        until(lambda: path.exists() and len(path.read_text().split()) == 2, "both replicas")
        return max(map(float, path.read_text().split()))

    def _clear(self) -> None:
        for path in self._times.iterdir():
            path.unlink()
        self._scratch.settle()
