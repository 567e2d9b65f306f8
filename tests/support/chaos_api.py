"""A loopback path to the test cluster's API server that answers some requests with errors."""

import contextlib
import http.client
import http.server
import random
import re
import ssl
import threading
import time
from collections import Counter
from datetime import datetime, timedelta

from lab import lab_folder

# A server can also fail after it has done what it was asked.
FAULTS = ("429", "500", "500 after acting")


class Overloaded(http.server.ThreadingHTTPServer):
    """Fails `share` of the requests. Inside `with`, the lab's kubeconfig leads through it."""

    ahead = 0

    def __init__(self, lab, share, seed=0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.lab = lab
        self.share = share
        self.chance = random.Random(seed)
        self.faults = Counter()
        self.tls = ssl.create_default_context(cafile=lab_folder() / "pki/apiserver.crt")

    def body(self, reply):
        return iter(reply.read1, b"")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        direct = self.lab.kubeconfig.read_text()
        here = f"http://127.0.0.1:{self.server_port}"
        self.lab.kubeconfig.write_text(direct.replace("https://127.0.0.1:6443", here))
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Skewed(Overloaded):
    """Shows pods as if the clock of the `node`, or of the whole `cluster`, were `seconds` ahead."""

    def __init__(self, lab, whose, seconds):
        super().__init__(lab, share=0)
        self.ahead = seconds if whose == "cluster" else 0
        keys = rb"\w+" if whose == "cluster" else b"startTime|startedAt|finishedAt"
        self._stamps = re.compile(rb'("(?:%s)":")([\d-]{10}T[\d:]{8}Z)' % keys)
        self._shift = timedelta(seconds=seconds)

    def body(self, reply):
        for line in reply:
            yield self._stamps.sub(self._moved, line)

    def _moved(self, found):
        moved = datetime.fromisoformat(found[2].decode()) + self._shift
        return found[1] + moved.strftime("%Y-%m-%dT%H:%M:%SZ").encode()


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        server, self.close_connection = self.server, True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        rarest = min(FAULTS, key=lambda kind: server.faults[kind])  # so that each has its turn
        fault = rarest if server.chance.random() < server.share else None
        server.faults[fault] += 1
        headers = {key: self.headers[key] for key in ("Accept", "Content-Type")}
        headers["Authorization"] = f"Bearer {server.lab.token}"
        link = http.client.HTTPSConnection("127.0.0.1", 6443, context=server.tls)
        with contextlib.closing(link), contextlib.suppress(OSError, http.client.HTTPException):
            if fault not in ("429", "500"):
                link.request(self.command, self.path, body, headers)
                reply = link.getresponse()
            if fault:
                self._answer(int(fault[:3]), [b'{"message": "injected"}'])
            else:
                self._answer(reply.status, server.body(reply))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def _answer(self, status, chunks):
        self.send_response_only(status)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.send_header("Date", self.date_time_string(time.time() + self.server.ahead))
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")
