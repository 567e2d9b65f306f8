"""A webhook and a mail server on loopback, which keep what they are sent."""

import contextlib
import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SECRET = "s3cr3tT0ken"


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        hook.tries.append(message)
        hook.answering.wait()
        status = hook.status(message)
        if status == 200:
            hook.messages.append(message)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("content-length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(ThreadingHTTPServer):
    """It hangs while `answering` is clear. `messages` are the `tries` that got status 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Hook)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"json://user:{SECRET}@{self.address}/{SECRET}"
        self.tries, self.messages = [], []
        self.status = lambda message: 200
        self.answering = threading.Event()
        self.answering.set()

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def server_close(self):
        self.answering.set()
        super().server_close()


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.messages.append(
                    email.message_from_bytes(data, policy=email.policy.default)
                )
            self.wfile.write(b"250 ok\r\n")


class MailServer(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)
        port = self.server_address[1]
        self.url = f"mailto://127.0.0.1:{port}?from=oarlock@example.test&to=ana@example.test"
        self.messages = []


@pytest.fixture
def endpoint():
    """Starts a `Webhook`, or a server of the given class."""
    with contextlib.ExitStack() as stack:

        def start(kind=Webhook):
            server = stack.enter_context(kind())
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


def notify_table(*urls, **keys):
    entries = {"urls": urls, **keys}
    return "[options.notify]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in entries.items())
