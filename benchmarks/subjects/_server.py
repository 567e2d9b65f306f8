"""`oarlock serve` on loopback, for the subjects that measure it."""

import http.client
import json
import socket
import subprocess
from contextlib import closing
from typing import Any

from harness import BIN, TIMEOUT, Bench, Scratch, require, until

TOKEN = "benchmark-token"


class Server:
    def __init__(self, bench: Bench, scratch: Scratch) -> None:
        self._scratch = scratch
        self.port = 0
        self.start()
        bench.callback(self.kill)

    def start(self) -> None:
        """Again on the same port, if it has run before."""
        log = self._scratch.folder / "server.log"
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [BIN / "oarlock", "serve", "--port", str(self.port)],
                env=self._scratch.env | {"OARLOCK_TOKEN": TOKEN},
                stderr=file,
            )
        until(lambda: "\n" in log.read_text(), "the server to start")
        line = log.read_text().partition("\n")[0]
        require("serving on" in line, f"the server did not start: {line}")
        self.port = int(line.rpartition(":")[2])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)

    def head(self, path: str) -> bytes:
        lines = [f"GET {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {TOKEN}"]
        return "\r\n".join([*lines, "", ""]).encode()

    def ask(self, method: str, path: str, body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT)) as link:
            link.request(method, path, None if body is None else json.dumps(body), headers)
            response = link.getresponse()
            data = response.read()
        require(response.status < 300, f"{method} {path}: {data!r}")
        return json.loads(data)
