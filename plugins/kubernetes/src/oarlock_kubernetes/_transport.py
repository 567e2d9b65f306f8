"""Authenticated connections, from the official client. The only module that imports it."""

import logging
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import urllib3
from kubernetes import client, config

from oarlock import UnavailableError
from oarlock_kubernetes._kubeconfig import Target

# Creating a gang, a few workers and the followers of logs each hold a connection.
_POOL_SIZE = 32


class Transport:
    """Raises `ConnectionError` for whatever goes wrong on the wire."""

    def __init__(self, target: Target) -> None:
        self._server = target.server.rstrip("/")
        self._lock = threading.Lock()
        self._header: dict[str, str] = {}
        self._asked_at = 0.0
        self._settings = client.Configuration()
        complaints = _Complaints()
        logging.getLogger().addHandler(complaints)
        try:
            if target.kubeconfig is None:
                config.load_incluster_config(self._settings)
            else:
                config.load_kube_config(
                    target.kubeconfig, target.context, self._settings, persist_config=False
                )
            self._settings.connection_pool_maxsize = _POOL_SIZE
            self._pool = client.rest.RESTClientObject(self._settings).pool_manager
        except Exception as error:
            complaints.messages.append(str(error))
        finally:
            logging.getLogger().removeHandler(complaints)
        if (
            target.kubeconfig
            and not complaints.messages
            and self._settings.host.rstrip("/") != self._server
        ):
            complaints.messages.append(f"it now leads to {self._settings.host}")
        if complaints.messages:
            who = f"context {target.context}" if target.context else "the service account"
            raise UnavailableError(f"cannot get credentials for {who}: {complaints.messages[0]}")

    def send(
        self,
        method: str,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
        *,
        silence: float | None,
    ) -> Any:
        """With `silence`, the body is streamed, and may pause for that long."""
        try:
            response = self._pool.urlopen(
                method,
                self._server + path,
                body=body,
                headers={**headers, **self._authorization()},
                timeout=urllib3.Timeout(connect=min(timeout, 10), read=timeout),
                retries=False,
                redirect=False,
                preload_content=silence is None,
            )
        except urllib3.exceptions.HTTPError as error:
            self._pool.clear()  # the idle connections have probably died with this one
            raise ConnectionError(_words(error)) from None
        if silence is not None and response.connection and response.connection.sock:
            response.connection.sock.settimeout(silence)
        return response

    def websocket(self, path: str) -> tuple[str, dict[str, Any]]:
        """With the same credentials, certificates and proxy as other requests."""
        headers, settings = self._authorization(), self._settings  # the first renews the second
        tls = {
            "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
            "check_hostname": bool(settings.verify_ssl) and settings.assert_hostname is not False,
            "ca_certs": settings.ssl_ca_cert,
            "certfile": settings.cert_file,
            "keyfile": settings.key_file,
            "server_hostname": settings.tls_server_name,
        }
        options: dict[str, Any] = {
            "header": {**headers, "User-Agent": "oarlock"},
            "sslopt": {key: value for key, value in tls.items() if value is not None},
            # Unless it is given a host, the library reads the environment instead of this list.
            "http_proxy_host": "none.invalid",
            "http_proxy_port": 1,
            "http_no_proxy": ["*"],
        }
        if proxy := getattr(self._pool, "proxy", None):
            account = proxy.auth and tuple(map(unquote, proxy.auth.split(":", 1)))
            options |= {"http_proxy_host": proxy.host, "http_proxy_port": proxy.port}
            options |= {"http_proxy_auth": account, "http_no_proxy": ["none.invalid"]}
        return f"ws{self._server.removeprefix('http')}{path}", options

    def _authorization(self) -> dict[str, str]:
        """Asked for once a second at most: the client reloads all of its settings each time."""
        with self._lock:  # this may run a credential plugin
            if abs(time.time() - self._asked_at) > 1:
                token = self._settings.auth_settings().get("BearerToken")
                self._header = {"Authorization": token["value"]} if token else {}
                self._asked_at = time.time()
            return self._header

    @staticmethod
    def chunks(response: Any) -> Iterator[bytes]:
        """A streamed body, as it arrives."""
        try:
            while data := response.read1(1 << 16):
                yield data
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise ConnectionError(_words(error)) from None
        finally:
            response.close()
            response.release_conn()

    def close(self) -> None:
        self._pool.clear()


class _Complaints(logging.Handler):
    """The client only logs a credential plugin's failure, and goes on anonymously."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self._thread = threading.get_ident()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append(record.getMessage())


def _words(error: BaseException) -> str:
    """The innermost cause, which has no object addresses in it to change at every try."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return getattr(error, "strerror", None) or str(error)
