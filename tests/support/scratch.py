"""Fixtures for tests that drive the installed `oarlock` command in a scratch home."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import oarlock as api

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent


def eventually(condition, timeout=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _each(processes, action):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


def _children(processes):
    found = []
    _each(processes, lambda process: found.extend(process.children()))
    return found


class Scratch:
    """Call it with a command's arguments. `folder` is the current directory."""

    def __init__(self, root):
        self.home = root / "home"
        self.folder = root / "work"
        self.folder.mkdir()
        self.client = api.Client(self.home)
        self._started = []

    def __call__(self, *args, status=0, input="", timeout=200, env=None):
        """Runs to its end, and checks the exit status unless `status` is None."""
        result = subprocess.run(
            [BIN / "oarlock", *map(str, args)],
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
            env={**os.environ, **(env or {})},
        )
        assert status in (None, result.returncode), f"{result.stdout[-5000:]}\n{result.stderr}"
        assert "oarlock/_" not in result.stderr, f"a traceback:\n{result.stderr}"
        return result

    def start(self, *args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        process = subprocess.Popen(
            [BIN / "oarlock", *map(str, args)], stdin=subprocess.DEVNULL, **options
        )
        self._started.append(process)
        return process

    def json(self, *args, **options):
        return json.loads(self(args[0], *args[1:], "--json", **options).stdout)

    def submit(self, *args, **options):
        return self("submit", *args, **options).stdout.strip()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def configure(self, text):
        self.home.mkdir(exist_ok=True)
        partial = self.home / "config.partial"
        partial.write_text(textwrap.dedent(text))
        partial.rename(self.home / "config.toml")

    def install(self, name, source, module=None):
        """Make a plugin visible, as pip would. Returns the variables under which it is."""
        site, module = self.folder / "site", module or name.replace("-", "_")
        self.write(site / f"{module}.py", source)
        info = site / f"{module}-1.0.dist-info"
        self.write(info / "METADATA", f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        self.write(info / "entry_points.txt", f"[oarlock]\n{name} = {module}\n")
        return {"PYTHONPATH": str(site)}

    def until(self, job, status, attempt=None, timeout=60):
        """The job, once it has this status."""

        def reached():
            info = self.client.status(job)
            there = info.status == status and attempt in (None, info.attempt)
            assert there or not info.status.final, f"it ended: {info.status}: {info.reason}"
            return there and info

        return eventually(reached, timeout)

    def log(self, job, **options):
        return b"".join(chunk.data for chunk in self.client.logs(job, **options)).decode()

    def controller(self):
        return int(eventually(lambda: (self.home / "driver.lock").read_text()))

    def processes(self):
        """Every process that a command in this home has started."""
        # One look misses a process that is in the middle of an exec, as it has no environment.
        return self._scan() or self._scan()

    def _scan(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("OARLOCK_HOME") == str(self.home)
                if ours and process.pid != os.getpid() and alive(process.pid):
                    found.append(process)
        return found

    def switch_off(self):
        """Kill every process as a power cut would, so that none of them sees another go."""
        frozen = set()
        # A process may fork as it is listed, and has no environment to know it by during exec.
        while new := {*self.processes(), *_children(frozen)} - frozen:
            _each(new, psutil.Process.suspend)
            frozen |= new
        _each(frozen, psutil.Process.kill)
        eventually(lambda: not self.processes())

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        try:
            if self.processes():
                live = [status for status in api.JobStatus if not status.final]
                with api.Client(self.home, warn=lambda _: None) as client:
                    for job in client.list(statuses=live, limit=None):
                        client.stop(job.id, force=True, wait=False)
            eventually(lambda: not self.processes(), 30)
        finally:
            self.client.close()
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()


@pytest.fixture
def oarlock(tmp_path, monkeypatch):
    """A `Scratch`. The test fails if a process outlives its jobs."""
    for name in [name for name in os.environ if name.startswith("OARLOCK_")]:
        if not name.startswith("OARLOCK_TEST_"):
            monkeypatch.delenv(name)
    scratch = Scratch(tmp_path)
    monkeypatch.setenv("OARLOCK_HOME", str(scratch.home))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(scratch.folder)
    yield scratch
    scratch.close()
