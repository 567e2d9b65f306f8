"""The web page in headless Chromium.

Playwright is imported on first use, so that environments without it can collect the tests.
"""

import contextlib
import re
import shutil

import pytest

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (e) => console.error("CSP", e.violatedDirective))
"""
_PATIENCE_MS = 30_000


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=_PATIENCE_MS)
    return sync_api.expect(locator)


@contextlib.contextmanager
def launch():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        with contextlib.closing(browser):
            yield browser


class Tab:
    """`page` is Playwright's. `problems` has its errors, and requests to other hosts."""

    def __init__(self, browser, **options):
        self.context = browser.new_context(**options)
        self.context.set_default_timeout(_PATIENCE_MS)
        self.context.add_init_script(_REPORT_VIOLATIONS)
        self.page = self.context.new_page()
        self.page.on("console", self._note_message)
        self.page.on("pageerror", lambda error: self._problems.append(error.stack))
        self.page.on("request", self._note_request)
        self._problems, self._allowed, self._url = [], [], None

    def _note_message(self, message):
        if message.type in ("error", "warning"):
            self._problems.append(f"{message.text} ({message.location['url']})")

    def _note_request(self, request):
        if not request.url.startswith(f"{self._url}/"):
            self._problems.append(f"a request for {request.url}")

    def allow(self, failure):
        """Chromium logs every request that fails, also those that a test means to."""
        self._allowed.append(re.compile(f"Failed to load resource: .*({failure})"))

    @property
    def problems(self):
        return [p for p in self._problems if not any(ok.match(p) for ok in self._allowed)]

    def visit(self, server, route=""):
        self._url = server.url
        self.page.goto(f"{server.url}/#/{route}")
        return self.page

    def sign_in(self, token):
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")

    def open(self, server, route="", token=None):
        """The page, signed in."""
        self.visit(server, route)
        self.sign_in(token or server.token)
        expect(self.page.get_by_role("button", name="Sign out")).to_be_visible()
        return self.page


@pytest.fixture(scope="module")
def chromium():
    with launch() as browser:
        yield browser


@pytest.fixture
def tab(chromium):
    """A `Tab`. The test fails if it has problems."""
    made = Tab(chromium)
    with contextlib.closing(made.context):
        yield made
        assert made.problems == [], made.problems
