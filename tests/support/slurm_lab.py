"""The cluster that tests/slurm/with-slurm has started around this process."""

import contextlib
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import psutil

from scratch import eventually

NODES = ("n1", "n2", "n3")


def run(*words, check=True):
    """As root, who is Slurm's administrator."""
    # A host that this boots is not one of the scratch home's processes.
    env = {name: value for name, value in os.environ.items() if name != "OARLOCK_HOME"}
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, env=env)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def processes(*parts):
    """Those of the cluster's hosts and of this one whose command line has all the parts."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            if all(part in line for part in parts):
                found.append(process)
    return found


class SlurmLab:
    """Configures the runtime `hpc`, with a folder of its own on the cluster."""

    def __init__(self, oarlock):
        assert "LAB_SSH_CONFIG" in os.environ, "run this under tests/slurm/with-slurm"
        self.oarlock = oarlock
        self.accounting = os.environ["LAB_ACCOUNTING"] != "0"
        self.shared = Path(tempfile.mkdtemp(dir=os.environ["LAB_HOME"]))
        self.shared.chmod(0o777)
        self.folder = self.shared / "it's a $folder"
        self.options = {
            "ssh": "lab-login",
            "ssh_config": os.environ["LAB_SSH_CONFIG"],
            "folder": str(self.folder),
            "python": os.environ.get("OARLOCK_TEST_PYTHON36", "python3"),
        }
        self.configure()

    def configure(self, more="", **options):
        options = {**self.options, **options}
        lines = (f"{k} = {json.dumps(v)}\n" for k, v in options.items() if v is not None)
        head = 'default_runtime = "hpc"\n[runtimes.hpc]\ntype = "slurm"\n'
        self.oarlock.configure(head + "".join(lines) + more)

    def submit(self, command, *, role=None, slurm=None, **keys):
        roles = {"worker": {"command": command, **(role or {})}} if command else keys.pop("roles")
        job = {"roles": roles, "restart_backoff": 0, "options": {"slurm": slurm or {}}, **keys}
        return self.oarlock.submit(self.oarlock.write("../job.json", json.dumps(job)).resolve())

    def finish(self, *args, **keys):
        return self.oarlock.client.wait(self.submit(*args, **keys), timeout=200)

    def reasons(self, job):
        return [attempt.reason for attempt in self.oarlock.client.attempts(job)]

    def says(self, job, words, timeout=60):
        """The job's reason, once it has these words."""
        client = self.oarlock.client
        return eventually(lambda: words in (said := client.status(job).reason) and said, timeout)

    def as_user(self, *words):
        """On the login node. Without the greeting."""
        script = f"echo; echo ---; cd {self.shared}; {shlex.join(map(str, words))}"
        said = run("ssh", "-F", self.options["ssh_config"], "lab-login", script)
        return said.partition("---")[2].strip()

    def slurm_ids(self, job="", states="all"):
        """By its folder, as the points of a sweep share their names."""
        rows = run("squeue", "-h", f"--states={states}", "-o", "%i %Z").splitlines()
        return [row.split()[0] for row in rows if not job or f"/jobs/{job}" in row]

    def slurm_id(self, job):
        return eventually(lambda: self.slurm_ids(job, "pending,running"))[0]

    def show(self, job):
        """scontrol's fields."""
        words = run("scontrol", "show", "job", "-o", self.slurm_id(job)).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    @contextlib.contextmanager
    def full(self):
        """Someone else's job has every node."""
        flags = ("--parsable", "-N3", "--exclusive", "--time=10", "--output=/dev/null")
        other = self.as_user("sbatch", *flags, "--wrap=sleep 600")
        try:
            eventually(lambda: other in self.slurm_ids(states="running"))
            yield other
        finally:
            run("scancel", other)

    @contextlib.contextmanager
    def without(self, host):
        """The host loses its power, and afterwards boots again."""
        run("lab-node", "kill", host)
        try:
            yield
        finally:
            run("lab-node", "start", host)
            up = ("sinfo", "-hN", "--responding", "--states=idle,mix,alloc", "--partition=main")
            eventually(lambda: len(run(*up, check=False).splitlines()) == len(NODES), 120)

    def disconnect(self):
        """End the shared ssh connections. This namespace has only those of this test."""
        for process in processes("ssh: ", "[mux]"):
            process.kill()

    def close_the_laptop(self):
        self.oarlock.switch_off()
        self.disconnect()
        eventually(lambda: not processes("exec(sys.stdin"))

    def close(self):
        client = self.oarlock.client
        try:
            if (self.oarlock.home / "oarlock.db").exists():
                for job in [job for job in client.list(limit=None) if not job.status.final]:
                    client.stop(job.id, force=True, wait=False)
                eventually(lambda: all(j.status.final for j in client.list(limit=None)), 120)
            client.close()
            eventually(lambda: not run("squeue", "-h"))
            eventually(lambda: not processes("agent.zip") and not processes("supervisor.zip"))
            assert not [*self.folder.glob("jobs/*/allocation-*")]
        finally:
            run("scancel", "--user=lab", check=False)
            self.disconnect()
