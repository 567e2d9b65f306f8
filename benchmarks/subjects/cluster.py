"""Creating gangs of 256 and 1,000 pods, and the requests of a controller whose jobs do not change.

No scheduler picks the pods up. Each way of creating them gets the same manifests, and Oarlock
is timed as its controller works: with its watch running, and with the owner and Service to make.
The 1,000-pod gang goes through a real controller, from `submit` until it reports on the last pod.
"""

import contextlib
import http.client
import json
import os
import re
import ssl
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import yaml
from harness import Bench, Result, Scratch, Stopwatch, require, until
from subjects.admission import Home, opened

from oarlock import Client
from oarlock._host.inputs import attempt_to_launch
from oarlock._host.submission.job_files import read_requests
from oarlock._host.submission.requests import check_requests

_KUBECONFIG = "LAB_KUBECONFIG"
_PODS = 256
_QUIET_SECONDS = 60
_CONFIG = """
default_runtime = "prod"
[runtimes.prod]
type = "kubernetes"
kubeconfig = "{}"
image = "none"
gang_scheduler = "none"
watch_timeout = "20s"
pods.pod_patch.spec.schedulerName = "nobody"
"""


def measure(bench: Bench) -> Iterator[Result]:
    config = _CONFIG.format(os.environ[_KUBECONFIG])
    gang = Gang(bench, bench.scratch(config))
    ours, raw, by_kubectl = bench.medians(gang.oarlock, gang.raw_http, gang.kubectl)
    gang.stop.set()
    yield Result("Creating a 256-pod gang", ours, raw, "raw HTTP, 8 threads", 1 / 0.9)
    yield Result("Creating a 256-pod gang", ours, by_kubectl, "kubectl create", 1)
    many, one = (quiet_requests(bench.scratch(config), jobs) for jobs in (100, 1))
    # A watch may or may not renew once more within the minute.
    yield Result("Requests a minute, 100 unchanged jobs", many, one, "1 job", 1.5, "")
    large, usual = (whole_gang(bench.scratch(config), pods) for pods in (1000, 100))
    yield Result("A 1,000-pod gang: time", large[0], usual[0], "100 pods", 12)
    yield Result(
        "A 1,000-pod gang: the controller's memory", large[1], usual[1], "100 pods", 12, "MiB"
    )


def kubectl(*args: str, text: str | None = None) -> str:
    command = ["kubectl", "--kubeconfig", os.environ[_KUBECONFIG], *args]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def clear_pods(expected: int) -> None:
    require(len(kubectl("get", "pods", "-o", "name").split()) == expected, "pods are missing")
    kubectl("delete", "--raw", "/api/v1/namespaces/default/pods")
    time.sleep(2)  # the controllers are still digesting the deletions


class Gang:
    def __init__(self, bench: Bench, scratch: Scratch) -> None:
        self._host = host = bench.enter_context(opened(Home(scratch.home)))
        job = {"snapshot": False, "roles": {"worker": {"command": "true", "replicas": _PODS}}}
        (submission,) = check_requests(host, read_requests(host, job, {}, print), offline=False)
        self._job = replace(submission.job, sizes={"worker": _PODS})
        self._pods = [manifest for manifest in submission.rendered if manifest["kind"] == "Pod"]
        self._handler = host.plugins.handler(self._job)
        self.stop = threading.Event()
        self._handler.runtime.start_listener("task", self.stop)

    def oarlock(self) -> float:
        self._job = replace(self._job, attempt=self._job.attempt + 2)
        attempt = attempt_to_launch(self._host, self._job, {})
        with Stopwatch() as watch:
            self._handler.submit(attempt)
        clear_pods(_PODS)
        self._handler.delete(attempt)
        return watch.seconds

    def _unwatched(self) -> list[dict]:
        """Under another home's label, so that our watch costs the baselines nothing."""
        text = json.dumps(self._pods).replace(self._host.store.facts.home_id, "0" * 12)
        return json.loads(text)

    def raw_http(self) -> float:
        config = yaml.safe_load(Path(os.environ[_KUBECONFIG]).read_text())
        tls = ssl.create_default_context(
            cafile=config["clusters"][0]["cluster"]["certificate-authority"]
        )
        headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"}
        headers["Content-Type"] = "application/json"
        bodies = [json.dumps(pod).encode() for pod in self._unwatched()]

        def send(share: list[bytes]) -> None:
            link = http.client.HTTPSConnection("127.0.0.1", 6443, context=tls)
            with contextlib.closing(link):
                for body in share:
                    link.request("POST", "/api/v1/namespaces/default/pods", body, headers)
                    link.getresponse().read()

        with Stopwatch() as watch, ThreadPoolExecutor(8) as pool:
            list(pool.map(send, [bodies[n::8] for n in range(8)]))
        clear_pods(_PODS)
        return watch.seconds

    def kubectl(self) -> float:
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": self._unwatched()})
        with Stopwatch() as watch:
            kubectl("create", "--validate=false", "-f", "-", text=text)
        clear_pods(_PODS)
        return watch.seconds


def whole_gang(scratch: Scratch, pods: int) -> tuple[float, float]:
    with Stopwatch() as watch, Client(scratch.home) as client:
        job = scratch.oarlock("submit", "--no-snapshot", "-n", pods, "--", "true").strip()
        until(lambda: client.status(job).replicas[-1].live, "the pods")
    memory = psutil.Process(int((scratch.home / "driver.lock").read_text())).memory_info().rss
    require(len(kubectl("get", "pods", "-o", "name").split()) == pods, "pods are missing")
    scratch.oarlock("delete", job)
    scratch.settle()
    return watch.seconds, memory / (1 << 20)


def quiet_requests(scratch: Scratch, jobs: int) -> float:
    """As the API server counts them, for the kinds that Oarlock uses in a namespace."""

    def served() -> float:
        lines = re.findall(
            r"^apiserver_request_total\{(.*)\} (\S+)", kubectl("get", "--raw", "/metrics"), re.M
        )
        ours = r'resource="(pods|configmaps|services)",scope="(namespace|resource)"'
        return sum(float(count) for labels, count in lines if re.search(ours, labels))

    (scratch.folder / "job.toml").write_text('snapshot = false\n[roles.w]\ncommand = "true"')
    ids = scratch.oarlock("submit", *["job.toml"] * jobs).split()
    until(lambda: all("scheduler" in job["reason"] for job in scratch.json("list")), "the pods")
    time.sleep(5)
    before = served()
    time.sleep(_QUIET_SECONDS)
    count = served() - before
    scratch.oarlock("delete", *ids)
    scratch.settle()
    return count
