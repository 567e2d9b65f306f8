"""The page's libraries come from their installed packages."""

import importlib.metadata

import httpx
import pytest

from serving import shared_server

__all__ = ["shared_server"]


@pytest.mark.parametrize(
    ("name", "distribution", "path"),
    [
        ("plotly.js", "plotly", "plotly/package_data/plotly.min.js"),
        ("xterm.js", "trame-xterm", "trame_xterm/module/serve/trame-xterm.umd.js"),
    ],
)
def test_a_library_is_served_as_installed_and_cached(shared_server, name, distribution, path):
    with httpx.Client(base_url=shared_server.url, trust_env=False, timeout=60) as http:
        first = http.get(f"/static/lib/{name}")
        again = http.get(f"/static/lib/{name}", headers={"if-none-match": first.headers["etag"]})
        assert http.get(f"/static/lib/{path}").status_code == 404
    installed = importlib.metadata.distribution(distribution).locate_file(path)
    assert first.content == installed.read_bytes()
    assert "javascript" in first.headers["content-type"]
    assert "unsafe" not in first.headers["content-security-policy"]
    assert (again.status_code, again.content) == (304, b"")
