"""Authenticated connections to the API server. The only module that imports an HTTP library."""

import base64
import ssl
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3

from oarlock import InputError, UnavailableError
from oarlock_kubernetes._kubeconfig import Target
from oarlock_kubernetes._kubeconfig_files import User
from oarlock_kubernetes._login import Credentials, Login
from oarlock_kubernetes._proxies import Proxy, find_proxy

# Creating a gang, a few workers and the followers of logs each hold a connection.
_POOL_SIZE = 32


class NoReplyError(ConnectionError):
    """The request was sent, and no reply came in time."""


class Transport:
    """Raises `ConnectionError` for whatever goes wrong on the wire."""

    def __init__(self, target: Target, login: Login | None = None) -> None:
        self._server = target.server.rstrip("/")
        # A controller of the first release may import this module after an upgrade, and has none.
        self._login = login or Login(target, 30)
        self._lock = threading.Lock()
        self._session: _Session | None = None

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
        session = self._current()
        try:
            response = session.pool.urlopen(
                method,
                self._server + path,
                body=body,
                headers=session.headers | headers,
                timeout=urllib3.Timeout(connect=min(timeout, 10), read=timeout),
                retries=False,
                redirect=False,
                preload_content=silence is None,
            )
        except urllib3.exceptions.HTTPError as error:
            session.pool.clear()  # the idle connections have probably died with this one
            late = isinstance(error, urllib3.exceptions.ReadTimeoutError)
            way = f", through the proxy {session.proxy.url}" if session.proxy else ""
            raise (NoReplyError if late else ConnectionError)(_words(error) + way) from None
        if response.status == 401:
            self._login.refused(session.credentials)
        else:
            session.credentials.accepted = True
        if silence is not None and (link := getattr(response.connection, "sock", None)):
            link.settimeout(silence)
        return response

    def websocket(self, path: str, timeout: float = 30) -> tuple[str, dict[str, Any]]:
        """With the same credentials, certificates and proxy as other requests."""
        session, server = self._current(), urlsplit(self._server)
        name, proxy = session.credentials.cluster.tls_server_name or server.hostname, session.proxy
        options: dict[str, Any] = {
            "header": [*(f"{key}: {value}" for key, value in session.lines), "User-Agent: oarlock"],
            "sslopt": {"context": session.tls, "server_hostname": name},
            # Unless it is given a host, the library reads the environment instead of this list.
            "http_proxy_host": "none.invalid",
            "http_proxy_port": 1,
            "http_no_proxy": ["*"],
        }
        if proxy and proxy.is_socks:
            secure = server.scheme == "https"
            address = (server.hostname, server.port or (443 if secure else 80))
            link = _through_socks(proxy, address, timeout)
            options["socket"] = (
                session.tls.wrap_socket(link, server_hostname=name) if secure else link
            )
        elif proxy and proxy.scheme == "https":
            fix = "use an http:// or socks5:// one"
            raise UnavailableError(f"cannot enter pods through the proxy {proxy.url}; {fix}")
        elif proxy:
            account = proxy.username and (proxy.username, proxy.password)
            options |= {"http_proxy_host": proxy.host, "http_proxy_port": proxy.port}
            options |= {"http_proxy_auth": account, "http_no_proxy": ["none.invalid"]}
        return f"ws{self._server[4:]}{path}", options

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
        if self._session:
            self._session.pool.clear()

    def _current(self) -> "_Session":
        credentials = self._login.credentials()
        if (session := self._session) and session.credentials is credentials:
            return session
        with self._lock:
            if not (self._session and self._session.credentials is credentials):
                try:
                    self._session = _Session(credentials, self._session)
                except InputError as error:
                    raise self._login.unusable(error) from None
            return self._session


class _Session:
    """What goes with one set of credentials. A new token keeps the connections that are open."""

    tls: ssl.SSLContext
    pool: urllib3.PoolManager

    def __init__(self, credentials: Credentials, earlier: "_Session | None") -> None:
        cluster = credentials.cluster
        self.credentials = credentials
        self.proxy = find_proxy(cluster.server, cluster.proxy_url, credentials.env)
        self.lines = [*_authorization(credentials), *_impersonation(credentials.user)]
        # http.client encodes as Latin-1, and the server reads UTF-8.
        sent = [(key, value.encode().decode("latin-1")) for key, value in self.lines]
        # Only the slower of the two can repeat a key, as groups need.
        self.headers: Any = (
            dict(sent) if len(dict(sent)) == len(sent) else urllib3.HTTPHeaderDict(sent)
        )
        self._way = (cluster, self.proxy, credentials.authority, credentials.certificate_and_key)
        if earlier and earlier._way == self._way:
            self.tls, self.pool = earlier.tls, earlier.pool
        else:
            self.tls = _tls(credentials)
            self.pool = _pool(credentials, self.tls, self.proxy)


def _authorization(credentials: Credentials) -> Iterator[tuple[str, str]]:
    user = credentials.user
    if token := (credentials.token or _provider_token(user)).strip():
        if not token.isprintable():
            raise InputError("its token has a line break or another control character in it")
        yield "Authorization", f"Bearer {token}"
    elif user.username:
        yield "Authorization", _basic(user.username, user.password)


def _basic(username: str, password: str | None) -> str:
    return f"Basic {base64.b64encode(':'.join((username, password or '')).encode()).decode()}"


def _provider_token(user: User) -> str:
    """The official client knows how to refresh those of an `auth-provider`. It is slow to load."""
    if not user.auth_provider:
        return ""
    from kubernetes.config.kube_config import KubeConfigLoader

    name = user.auth_provider.get("name")
    config = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": {"auth-provider": user.auth_provider}}],
    }
    try:
        loader = KubeConfigLoader(config, "only")
        loader.load_and_set(type("Settings", (), {"api_key": {}})())
        return str(loader.token).removeprefix("Bearer ")
    except Exception as error:  # its message may quote a token
        fix = "log in again with kubectl, or move to an exec plugin"
        problem = f"its auth-provider {name} gave no token ({type(error).__name__})"
        raise InputError(f"{problem}; {fix}") from None


def _impersonation(user: User) -> Iterator[tuple[str, str]]:
    if user.as_user:
        yield "Impersonate-User", user.as_user
    if user.as_uid:
        yield "Impersonate-Uid", user.as_uid
    for group in user.as_groups:
        yield "Impersonate-Group", group
    for key, values in user.as_user_extra.items():
        for value in values:
            yield f"Impersonate-Extra-{quote(key, safe='')}", value


def _tls(credentials: Credentials) -> ssl.SSLContext:
    """Verifies as kubectl does, and needs no file afterwards.

    Python's default context is stricter from 3.13 on, and refuses older clusters' authorities.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    try:
        if credentials.cluster.insecure_skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif credentials.authority:
            context.load_verify_locations(cadata=credentials.authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
    except (ssl.SSLError, ValueError):
        raise InputError("its certificate authority is not a PEM certificate") from None
    if credentials.certificate_and_key:
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl loads only files
                file.write(credentials.certificate_and_key)
                context.load_cert_chain(file.name, password="")
        except OSError as error:
            raise InputError(f"cannot load its client certificate and key: {error}") from None
    return context


def _pool(
    credentials: Credentials, tls: ssl.SSLContext, proxy: Proxy | None
) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": _POOL_SIZE}
    if urlsplit(credentials.cluster.server).scheme == "https":
        options |= {"ssl_context": tls, "cert_reqs": tls.verify_mode}
        options["server_hostname"] = credentials.cluster.tls_server_name or None
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.is_socks:
        from urllib3.contrib.socks import SOCKSProxyManager

        return SOCKSProxyManager(proxy.url, proxy.username, proxy.password, **options)
    if proxy.username:
        options["proxy_headers"] = {"Proxy-Authorization": _basic(proxy.username, proxy.password)}
    if proxy.scheme == "https":  # which is shown no client certificate
        options["proxy_ssl_context"] = _tls(
            Credentials(credentials.cluster, User(), credentials.authority)
        )
        options["proxy_ssl_context"].load_default_certs()
    return urllib3.ProxyManager(proxy.url, **options)


def _through_socks(proxy: Proxy, address: tuple[str | None, int], timeout: float) -> Any:
    """websocket-client would need a second SOCKS library."""
    import socks  # type: ignore[import-untyped]

    way = (socks.SOCKS5, proxy.host, proxy.port, True, proxy.username, proxy.password)
    return socks.create_connection(address, timeout, None, *way)


def _words(error: BaseException) -> str:
    """The innermost cause, which has no object addresses in it to change at every try."""
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return getattr(error, "strerror", None) or str(error)
