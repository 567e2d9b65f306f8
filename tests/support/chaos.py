"""A mixed workload whose commands, controllers and supervisors get `kill -9` at random moments.

The seed fixes the choices; the machine's timing still varies from run to run.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil

import nodes
from chaos_checks import CAPACITY, MAX_PARALLEL, POINTS, QUEUE_MAX, Audit
from scratch import eventually

KINDS = ("plain", "flaky", "doomed", "litter", "served", "endless")
_USERS = 2
_BACKLOG = 6
_PATIENCE = 240


class Round:
    """Runs in a `Scratch` whose home is in the environment; on pods if given its `Lab`.

    The `failing` nodes are killed too, in turns. None is cut off, as its replicas would run on.
    """

    odds = 0.3

    def __init__(self, oarlock, seed, lab=None, failing=()):
        self.oarlock = oarlock
        self.audit = Audit(oarlock, lab)
        self.kills = Counter()
        self.jobs = []
        self._lab = lab
        self._nodes = failing
        self._dead = None
        self._seed = seed
        self._numbers = itertools.count()
        self._calm = threading.Event()
        self._lock = threading.Lock()
        # Four replicas fill one of the lab's nodes, and only placement knows its capacity.
        self.audit.capacity *= 1 + len(failing)
        self._gpus = 2 if lab else 1

    def run(self, kills, halfway=lambda: None):
        """Returns the violations. `halfway` is called once, while commands go on."""
        self._configure()
        with mock.patch.dict(os.environ, self.oarlock.install("broken", "import nosuch")):
            chance = random.Random(self._seed)
            jobs = [*(self._job(chance, kind) for kind in KINDS), *self._pipeline(chance)]
            first = self.oarlock.client.submit_all(jobs)
            self.audit.accepted.update(job.id for job in first)
            self.jobs = self.audit.glance()
            with ThreadPoolExecutor(_USERS) as pool:
                users = [pool.submit(self._use, user) for user in range(_USERS)]
                try:
                    self._kill_until(chance, kills // 2, users)
                    halfway()
                    self._kill_until(chance, kills, users)
                finally:
                    self._calm.set()
                    if self._dead:
                        eventually(self._revive_node, _PATIENCE)
                for user in users:
                    user.result()
            self._finish()
            self.audit.conclude()
        return sorted(self.audit.violations)

    # The workload

    def _configure(self):
        folder, runtime = self.oarlock.folder, "prod" if self._lab else "local"
        (folder / "alive").mkdir()
        shutil.copy(Path(__file__).with_name("chaos_replica.py"), folder)
        self.oarlock.write("bad.toml", 'max_restart = 1\n[roles.worker]\ncommand = "true"')
        queues = "".join(
            f'[queues.{name}]\nruntime = "{runtime}"\nmax = {{ gpu = {most * self._gpus} }}\n'
            for name, most in QUEUE_MAX.items()
        )
        if self._lab:
            self._lab.grant("oarlock-nodes")
            placement = 'gang_scheduler = "placement"\nnode_lost_timeout = "3s"'
            self._lab.configure(f"{placement}\n{queues}")
        else:
            self.oarlock.configure(f"[runtimes.local]\ncapacity = {{ gpu = {CAPACITY} }}\n{queues}")

    def _job(self, chance, kind):
        folder = str(self.oarlock.folder)

        def role(part, replicas, gang):
            command = [sys.executable, "-IS", f"{folder}/chaos_replica.py", folder, part, str(gang)]
            return {"command": command, "replicas": replicas, "resources": {"gpu": self._gpus}}

        size = chance.randint(2 if kind in ("flaky", "doomed") else 1, 2 if self._lab else 3)
        roles = {"worker": role(kind, size, size)}
        if kind == "served":
            server = role("serve", 1, 2) | {"service": True, "ports": ["rpc"]}
            roles = {"server": server, "worker": role(kind, 1, 2)}
        elif kind == "endless":
            roles["worker"] |= {"min_replicas": 1, "max_replicas": 3}
            roles["worker"]["command"][-1] = "1"
        job = {"name": f"{kind}-{next(self._numbers)}", "labels": {"kind": kind}, "roles": roles}
        job |= {"queue": chance.choice([*QUEUE_MAX]), "priority": chance.randint(0, 1)}
        job |= {"max_restarts": 1000, "max_disruptions": 1000, "fatal_exit_codes": [3]}
        job |= {"restart_backoff": 0, "grace_period": 1, "snapshot": False}
        if self._lab:
            job["options"] = {"kubernetes": {"volumes": [{"path": folder, "host_path": folder}]}}
        if self._nodes:
            job["options"]["placement"] = {"strategy": "spread"}
        return job

    def _pipeline(self, chance):
        """One job, then a sweep, and then another job."""
        jobs = first, sweep, last = [self._job(chance, "plain") for _ in range(3)]
        sweep["sweep"] = {"grid": {"n": f"1..{POINTS}"}, "max_parallel": MAX_PARALLEL}
        sweep |= {"env": {"N": "{n}"}, "after": [first["name"]]}
        last["after"] = [sweep["name"]]
        for job in jobs:
            job["labels"]["pipeline"] = first["name"]
            job["roles"]["worker"]["replicas"], job["roles"]["worker"]["command"][-1] = 1, "1"
        return jobs

    def _next_command(self, chance):
        live = [job for job in self.jobs if not job.status.final]
        if not self.audit.refusals or chance.random() < 0.03:
            return ["submit", "bad.toml"]
        if not live or (len(live) < _BACKLOG and chance.random() < 0.8):
            kind = chance.choice([*KINDS, None])
            jobs = [self._job(chance, kind)] if kind else self._pipeline(chance)
            return ["submit", self.oarlock.write(f"{jobs[0]['name']}.json", json.dumps(jobs))]
        job = chance.choice([job for job in live if job.status == "running"] + live)
        if job.status == "suspended":
            return ["resume", job.id]
        choices = [["suspend", job.id], ["logs", job.id], ["update", job.id, "--priority", 1]]
        if job.elastic:
            choices += [["scale", job.id, chance.randint(1, 3)], *[["stop", job.id]] * 4]
        return chance.choice(choices)

    def _use(self, user):
        chance = random.Random(f"{self._seed}/{user}")
        while not self._calm.is_set():
            args = self._next_command(chance)
            bad = args[1] == "bad.toml"
            command = self.oarlock.start(*args)
            if not bad and chance.random() < 0.6:
                self._await_store(command)
                time.sleep(chance.expovariate(1 / 0.1))
                command.kill()
            while command.poll() is None and (bad or not self._calm.is_set()):
                time.sleep(0.02)
            command.kill()
            printed, said = command.communicate()
            if command.returncode == -9:
                self._count("command")
            if bad:
                self.audit.refusal(command.returncode, said)
            elif args[0] == "submit":
                self.audit.accepted.update(printed.split())
                self.audit.expect(command.returncode <= 0, 1, f"a good job was refused: {said}")
            self.audit.expect("Traceback" not in said, 1, f"{args} crashed: {said}")

    def _await_store(self, command):
        """Most of a command's life is imports, during which a kill proves nothing."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(command.pid)
            while command.poll() is None and not _open(process, "/oarlock.db"):
                time.sleep(0.02)

    # The kills

    def _kill_until(self, chance, kills, users):
        goal, kinds = 0, self._kinds()
        while self.kills.total() < kills or len(self.kills) < kinds:
            if any(user.done() for user in users):
                return  # it has raised, and `run` will
            time.sleep(chance.uniform(0, 0.3))
            self.jobs = self.audit.glance()
            if self._nodes and (not self._dead or self._revive_node()):
                self._kill_node(chance)
            victims = self._victims()
            # A controller mostly gets to do something first, or no job would ever end.
            progress = self.oarlock.client.events(limit=1, newest=True)[0].id
            if victims["controller"] and (progress >= goal or chance.random() < 0.03):
                self._kill("controller", chance.choice(victims["controller"]))
                goal = progress + chance.randint(1, 8)
            for kind in sorted(victims.keys() - {"controller"}):
                if victims[kind] and (chance.random() < self.odds or not self.kills[kind]):
                    self._kill(kind, chance.choice(victims[kind]))

    def _kinds(self):
        return 2 if self._lab and not self._nodes else 3

    def _kill_node(self, chance):
        """One that has a replica which would go on for long."""
        running = [job for job in self.jobs if job.status == "running" and job.elastic]
        if used := sorted({r.node for job in running for r in job.replicas} & {*self._nodes}):
            self._dead = chance.choice(used)
            nodes.lab_node("kill", self._dead)
            self._count("node")
            self.audit.dead_nodes.add(self._dead)

    def _revive_node(self):
        """Once its pods have been given up."""
        if nodes.is_usable(self._dead):
            return False
        if self._lab.get("pods", "--field-selector", f"spec.nodeName={self._dead}"):
            self.oarlock.client.list()  # which starts a controller
            return False
        nodes.lab_node("start", self._dead)
        eventually(lambda: nodes.is_usable(self._dead), _PATIENCE)
        self._dead = None
        return True

    def _victims(self):
        """Only this home's. The launcher that supervisors are forked from counts as one of them."""
        victims = {"controller": [], "supervisor": []}
        for process in self.oarlock.processes():
            with contextlib.suppress(psutil.Error):
                if "forking.main()" in " ".join(process.cmdline()):
                    victims["supervisor"].append(process)
                elif _open(process, "/driver.lock"):
                    victims["controller"].append(process)
        return victims

    def _kill(self, kind, process):
        with contextlib.suppress(psutil.Error):
            locks = _open(process, "/lock") if kind == "supervisor" else []
            process.kill()
            self._count(kind)
            self.audit.supervisor_kills += kind == "supervisor"
            self.audit.lost_supervisors.update("/".join(Path(lock).parts[-4:-1]) for lock in locks)

    def _count(self, kind):
        with self._lock:
            self.kills[kind] += 1

    def _finish(self):
        client, deadline = self.oarlock.client, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            self.jobs = self.audit.glance()
            if all(job.status.final for job in self.jobs):
                return
            for job in self.jobs:
                if job.elastic and not job.status.final:
                    client.stop(job.id, wait=False)
                elif job.status == "suspended":
                    client.resume(job.id)
            time.sleep(0.2)


def _open(process, suffix):
    return [file.path for file in process.open_files() if file.path.endswith(suffix)]
