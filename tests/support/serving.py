"""A real `oarlock serve` on loopback, in a scratch home."""

import contextlib
import os
import re
import signal
import subprocess

import httpx
import pytest

import oarlock as api
from oarlock_server._tokens import Tokens
from scratch import BIN, Scratch, eventually

TOKEN = "administrator-token-for-tests"


class Server:
    """`url` and `token` reach it as an administrator; so do `http` and the remote `client`.

    `oarlock` is the `Scratch` of its home. `env` makes a command remote.
    """

    def __init__(self, oarlock):
        self.oarlock = oarlock
        self.token = TOKEN
        self.process = self.url = None
        self._log = oarlock.home.parent / "server.log"
        self._opened = contextlib.ExitStack()

    def start(self, *args, token=TOKEN, env=None):
        """Again on the same port, if it has run before."""
        port = self.url.rpartition(":")[2] if self.url else 0
        variables = {k: v for k, v in os.environ.items() if not k.startswith("OARLOCK_")} | {
            "OARLOCK_HOME": str(self.oarlock.home),
            "OARLOCK_TOKEN": token,
            "KUBECONFIG": str(self.oarlock.home.parent / "no-kubeconfig"),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / "oarlock", "serve", "--port", str(port), *map(str, args)],
                env=variables | (env or {}),
                cwd=self.oarlock.home.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def serving():
            assert self.process.poll() is None, self.log()
            return re.search(r"serving on (\S+)\n", self.log())

        self.url = eventually(serving)[1]
        self.env = {"OARLOCK_SERVER": self.url, "OARLOCK_TOKEN": self.token}
        self.http = self.http_as(self.token)
        self.client = self.client_as(self.token)
        return self

    def stop(self, how=signal.SIGTERM):
        """Its exit status."""
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def log(self):
        return self._log.read_text()

    def create_token(self, user, role="user", queues=(), grants=(), **limits):
        return Tokens(self.oarlock.home).create(user, role, queues, grants, **limits)[1]

    def http_as(self, token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        http = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False
        )
        return self._opened.enter_context(http)

    def client_as(self, token, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OARLOCK_SERVER", self.url)
            patch.setenv("OARLOCK_TOKEN", token)
            patch.setenv("OARLOCK_HOME", str(self.oarlock.home.parent / "laptop"))
            patch.delenv("OARLOCK_CONFIG", raising=False)
            return self._opened.enter_context(api.Client(**options))

    def submit(self, command, replicas=1, role=None, token=None, **keys):
        """The id of a job with one role, and no code."""
        roles = {"worker": {"command": command, "replicas": replicas, **(role or {})}}
        headers = {"authorization": f"Bearer {token or self.token}"}
        body = {"jobs": [{"spec": {"roles": roles, **keys}}]}
        response = self.http.post("/api/v1/jobs", json=body, headers=headers)
        assert response.status_code == 201, response.text
        return response.json()["jobs"][0]["id"]

    def close(self):
        self._opened.close()
        if self.process:
            self.stop()
            assert "Traceback" not in self.log(), self.log()


@pytest.fixture
def server(oarlock):
    """A `Server` on the test's own home. It is not started yet."""
    with contextlib.closing(Server(oarlock)) as made:
        yield made


@pytest.fixture(scope="module")
def shared_server(request, tmp_path_factory):
    """A running `Server` for a whole module, configured by the module's `CONFIG` if it has one."""
    scratch = Scratch(tmp_path_factory.mktemp("server"))
    scratch.configure(getattr(request.module, "CONFIG", ""))
    with contextlib.closing(scratch), contextlib.closing(Server(scratch)) as made:
        yield made.start()
