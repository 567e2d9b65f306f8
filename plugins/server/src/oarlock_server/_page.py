"""The web page's files and those of its libraries, which need no token."""

import importlib.util
import os
from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_WEB = Path(__file__).with_name("web")
# By their names under /static: the installed package that has each, and where in it.
_LIBRARIES = {
    "lib/plotly.js": ("plotly", "package_data/plotly.min.js"),
    "lib/xterm.js": ("trame_xterm", "module/serve/trame-xterm.umd.js"),
}
# The hash is that of no text: Plotly adds an empty style element, and fills it from its script.
_POLICY = (
    b"default-src 'none'; script-src 'self'; img-src 'self' data:; "
    b"style-src 'self' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='; "
    b"font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'"
)
PAGE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"content-security-policy", _POLICY),
]


class _Files(StaticFiles):
    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        if path not in _LIBRARIES:
            return super().lookup_path(path)
        package, inside = _LIBRARIES[path]
        spec = importlib.util.find_spec(package)  # which does not import it
        for folder in (spec and spec.submodule_search_locations) or ():
            if (file := Path(folder, inside)).is_file():
                return str(file), file.stat()
        return "", None


def add_page(app: FastAPI) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return FileResponse(_WEB / "index.html")

    app.mount("/static", _Files(directory=_WEB))
