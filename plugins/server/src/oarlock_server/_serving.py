"""The server's process, from its socket to its last request."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import ssl
from collections.abc import Iterable, Iterator
from types import FrameType

import anyio.to_thread
import uvicorn

from oarlock import Client, Hosting, InputError, JobStatus, NotFoundError, OarlockError
from oarlock_server._app import make_app
from oarlock_server._metrics import Metrics
from oarlock_server._options import ServerOptions
from oarlock_server._service import Service, warnings
from oarlock_server._tokens import Tokens
from oarlock_server._uploads import Uploads

_DRAIN_SECONDS = 20
_THREADS = 100  # so that requests which wait for a slow cluster leave some for the others
_log = logging.getLogger("oarlock")


def run_server(client: Client, host: str | None, port: int | None) -> None:
    # Before any process is started, so that neither a job nor its supervisor inherits them.
    administrator = os.environ.pop("OARLOCK_TOKEN", "").strip()
    os.environ.pop("OARLOCK_SERVER", None)
    logging.basicConfig(format="oarlock: %(message)s", level=logging.WARNING)
    _log.setLevel(min(logging.INFO, _log.getEffectiveLevel()))  # lower with -v
    logging.getLogger("uvicorn.error").addFilter(_without_cancellations)
    metrics = Metrics()
    hosting = Hosting(client, warn=_warn, timed=metrics.timed)
    options: ServerOptions = hosting.options("server")
    host = host or options.host
    _check_tls(options)
    with _listen(host, options.port if port is None else port) as listener:
        service = Service(
            hosting=hosting,
            tokens=Tokens(hosting.home, administrator, hosting.plugin_classes),
            uploads=Uploads(hosting.home),
            metrics=metrics,
            listening_on=host,
        )
        metrics.streams.set_function(lambda: len(service.streams))
        server = _Server(service, options)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with hosting:
            metrics.watch(hosting)
            if not (administrator or service.tokens.path.exists()):
                _, secret = service.tokens.create("admin", "admin")
                _log.info("the administrator's token, which is shown only once: %s", secret)
            _announce(listener, options, _about_accounts(service))
            server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, service: Service, options: ServerOptions) -> None:
        self._service = service
        config = uvicorn.Config(
            make_app(service),
            ssl_certfile=options.tls_certificate,
            ssl_keyfile=options.tls_key,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_keep_alive=30,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.closing = True
        super().handle_exit(sig, frame)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours cover the takeover and the handing back too


def _warn(message: str) -> None:
    said = warnings.get(None)
    if said is None:
        _log.warning("warning: %s", message)
    elif message not in said:
        said.append(message)


def _without_cancellations(record: logging.LogRecord) -> bool:
    """At shutdown, uvicorn would print a traceback for each request that it cuts off."""
    if str(record.msg).startswith("Cancel %s running task"):
        record.msg = f"cut off %s requests that were unfinished after {_DRAIN_SECONDS} seconds"
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _about_accounts(service: Service) -> Iterator[str]:
    """Whose rights local jobs have."""
    if "local" not in service.hosting.runtimes().values():
        return
    tokens = service.tokens.all()
    if os.geteuid():
        yield (
            "local jobs run as the server's own account, so they can read every token and job; "
            "only a server that runs as root can give each user their own account"
        )
        users, problem = {t.user for t in tokens if t.account}, "cannot run local jobs"
    else:
        yield (
            "local jobs run as the Unix account on their token (token create --account); "
            "without one, those of administrators and of the grant local run as root"
        )
        users = {t.user for t in tokens if "local" in t.grants}
        trusted = {"admin", *users, *(t.user for t in tokens if t.role == "admin")}
        for user in sorted(_with_jobs_as_server(service.hosting) - trusted - {"root"}):
            yield f"warning: {user} has unfinished jobs that run as root; stop them"
        problem = "can run any command as root, through the grant local"
    if users:
        yield f"warning: {', '.join(sorted(users))} {problem}"


def _with_jobs_as_server(hosting: Hosting) -> set[str]:
    """The users whose unfinished jobs run as this process's account."""
    live, users = [status for status in JobStatus if not status.final], set()
    for job in hosting.client().list(statuses=live, limit=None):
        with contextlib.suppress(NotFoundError):
            if job.user not in users and hosting.account_of(job.id) == "":
                users.add(job.user)
    return users


def _check_tls(options: ServerOptions) -> None:
    if options.tls_certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(options.tls_certificate, options.tls_key, password="")
        except OSError as error:
            message = f"cannot be loaded with its key: {error.strerror or error}"
            raise InputError(message, field="options.server.tls_certificate") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise OarlockError(f"cannot listen on {host} port {port}: {why}") from None
    # Connections inherit it; without it each reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(listener: socket.socket, options: ServerOptions, notes: Iterable[str]) -> None:
    address, port = listener.getsockname()[:2]
    if not (options.tls_certificate or ipaddress.ip_address(address).is_loopback):
        _log.warning("warning: without TLS here or in a proxy, tokens cross the network in clear")
    scheme = "https" if options.tls_certificate else "http"
    url = f"{scheme}://{f'[{address}]' if ':' in address else address}:{port}"
    # In one write, as programs wait for the address.
    _log.info("%s", "\noarlock: ".join([f"serving on {url}", *notes]))
