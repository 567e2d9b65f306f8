"""A server that runs as root, for the accounts that `with-accounts` makes."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Every account can run it, wherever the tests' own Python is.
PYTHON = "/usr/bin/python3"


class User:
    """Call it with a command's arguments, as a `Scratch`."""

    def __init__(self, server, name, **token):
        self.name, self._oarlock = name, server.oarlock
        flags = [f"--{key}={value}" for key, value in (token or {"account": name}).items()]
        self.token = server.oarlock("token", "create", name, *flags).stdout.strip()
        self.client, self.http = server.client_as(self.token), server.http_as(self.token)
        self._server = server
        self.env = {
            **server.env,
            "OARLOCK_TOKEN": self.token,
            "OARLOCK_HOME": str(server.oarlock.home.parent / "laptop"),
        }

    def __call__(self, *args, **options):
        return self._oarlock(*args, env=self.env, **options)

    def submit(self, command, **keys):
        return self._server.submit(command, token=self.token, **keys)

    def run(self, command, status="succeeded", **keys):
        """The finished job, and its log."""
        job = self.client.wait(self.submit(command, **keys))
        log = self._oarlock.log(job.id)
        assert job.status == status, (job.reason, log)
        return job, log


@contextlib.contextmanager
def open_folder():
    """One that every account can reach, unlike pytest's."""
    folder = Path(tempfile.mkdtemp(prefix="oarlock-accounts-", dir="/tmp"))
    folder.chmod(0o755)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@pytest.fixture
def lab(server):
    """The running `Server`, with `ana`, `ben`, and the accounts' `folder`."""
    assert os.geteuid() == 0, "run these tests as root, under tests/support/with-accounts"
    with open_folder() as folder:
        server.folder = folder / "jobs"
        server.config = f'[runtimes.local]\ntype = "local"\naccounts_folder = "{server.folder}"\n'
        server.oarlock.configure(server.config)
        server.start(env={"PATH": "/usr/bin:/bin"})
        server.ana, server.ben = User(server, "ana"), User(server, "ben")
        yield server
        for job in server.client.list(limit=None):
            server.client.stop(job.id, force=True)
