import contextlib
import threading

import httpx
import pytest

from oarlock import Policy
from oarlock_extender._server import Application, http_server, listen
from oarlock_extender._views import Views


@pytest.fixture(scope="module")
def _listening():
    """One real server, whose application each test replaces."""
    current = []

    async def application(scope, receive, send):
        await current[-1](scope, receive, send)

    server = http_server(application)
    server.config.timeout_graceful_shutdown = 1
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
            yield current, client
        server.should_exit = True
        thread.join()


@pytest.fixture
def serve_app(_listening):
    """Serves an ASGI application, and gives an HTTP client of it."""
    current, client = _listening

    def serve_app(application):
        current[:] = [application]
        return client

    return serve_app


@pytest.fixture
def serve(serve_app):
    """Serves these policies, and gives an HTTP client."""
    with contextlib.ExitStack() as stack:

        def serve(*policies, views=None, **settings):
            settings = {"timeout": 20, "permit_on_error": False, "max_body": 1 << 20, **settings}
            application = Application(policies, views or Views(), **settings)
            stack.callback(application.close)
            return serve_app(application)

        yield serve


@pytest.fixture
def policy():
    """Makes a policy of functions, which take no `self`."""

    def policy(name="test", **verbs):
        methods = {verb: staticmethod(function) for verb, function in verbs.items()}
        return type("Made", (Policy,), {"name": name, **methods})()

    return policy
