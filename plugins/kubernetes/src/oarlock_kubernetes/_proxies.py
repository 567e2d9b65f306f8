"""Which proxy leads to the API server, by kubectl's rules."""

import contextlib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from oarlock import InputError

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    username: str | None
    password: str | None = field(repr=False)

    @property
    def is_socks(self) -> bool:
        return self.scheme.startswith("socks")

    @property
    def url(self) -> str:
        """Without the account. kubectl always lets a SOCKS proxy resolve names."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'socks5h' if self.is_socks else self.scheme}://{host}:{self.port}"


def find_proxy(server: str, proxy_url: str, env: Mapping[str, str]) -> Proxy | None:
    source, url = "proxy-url", proxy_url
    if not url:
        source = f"{urlsplit(server).scheme.upper()}_PROXY"
        url = env.get(source) or env.get(source.lower(), "")
        if not url or _is_exempt(server, env.get("NO_PROXY") or env.get("no_proxy", "")):
            return None
        url = url if "://" in url else f"http://{url}"
    with contextlib.suppress(ValueError):  # its message may quote the password
        parts = urlsplit(url)
        if parts.scheme in _PORTS and parts.hostname:
            account = (part and unquote(part) for part in (parts.username, parts.password))
            return Proxy(parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme], *account)
    raise InputError(f"{source} is not an http://, https:// or socks5:// address")


def _is_exempt(server: str, no_proxy: str) -> bool:
    parts = urlsplit(server)
    host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
    for entry in ("localhost", "127.0.0.0/8", "::1", *no_proxy.lower().split(",")):
        entry = entry.strip()
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                return True
        name = entry.removesuffix(f":{port}").strip("[]")
        below = "." + name.removeprefix("*").removeprefix(".")
        if name and (name in ("*", host) or host.endswith(below)):
            return True
    return False
