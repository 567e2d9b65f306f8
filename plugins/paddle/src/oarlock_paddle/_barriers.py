"""The store at which the trainers of a parameter-server job meet, to set up gloo barriers.

Paddle would serve it from pserver 0, but opens that pserver's own port only after every trainer
has been to the store, while a trainer that finds the port closed crashes. No start order suits
both. So pserver 0 leaves gloo alone, and a few lines of Python serve the store beside it. They
travel in the command, because Oarlock need not be installed where the replica runs.
"""

import re
from collections.abc import Sequence

from oarlock import JobSpec
from oarlock_paddle._options import PaddleOptions
from oarlock_paddle._roles import PSERVER

# It binds before it forks, so that a failure is the pserver's and no trainer waits for ever.
_STORE = """\
import http.server, os, signal, socketserver, sys
values = {}
class Store(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=b""):
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
    def do_GET(self):
        self.reply(200, values[self.path]) if self.path in values else self.reply(404)
    def do_PUT(self):
        values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200)
    def do_DELETE(self):
        self.reply(200)
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 1024
host, port = sys.argv[1].rsplit(":", 1)
server = Server((host, int(port)), Store)
if os.fork() == 0:
    server.serve_forever()
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try:
    os.execvp(sys.argv[2], sys.argv[2:])
except OSError as error:
    print("cannot run %s: %s" % (sys.argv[2], error.strerror), file=sys.stderr)
    sys.exit(127)
"""


def has_barriers(spec: JobSpec) -> bool:
    """Not if fault tolerant: they would wait for a lost trainer.

    Nor if pservers run their image's own command, which cannot be wrapped.
    """
    pserver = spec.roles.get(PSERVER)
    return bool(pserver and pserver.command) and not PaddleOptions.of(spec).fault_tolerant


def with_store(command: Sequence[str], address: str) -> list[str]:
    """A command that starts the store at `address`, and then becomes `command`."""
    python = command[0] if re.fullmatch(r"(.*/)?python[0-9.]*", command[0]) else "python3"
    return [python, "-I", "-c", _STORE, address, *command]
