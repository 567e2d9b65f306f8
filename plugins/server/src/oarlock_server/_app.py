"""Puts the routes, the page and the guard together."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from oarlock import InputError, OarlockError
from oarlock_server import _host_routes, _job_routes, _list_routes, _stream_routes
from oarlock_server._errors import RefusedError
from oarlock_server._guard import Guard
from oarlock_server._page import add_page
from oarlock_server._service import JSON, Service, error_reply
from oarlock_server._wire import PREFIX


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the token, which the guard asks for, and with a stream's refusals as JSON."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
        refusal = {JSON: {"schema": {"$ref": "#/components/schemas/ErrorReply"}}}
        for path, operations in schema["paths"].items():
            for operation in operations.values() if path != "/healthz" else ():
                for status, words in (("4XX", "Refused"), ("503", "Not now")):
                    operation["responses"][status] = {"description": words, "content": refusal}
        return schema


def make_app(service: Service) -> ASGIApp:
    app = _Api(
        title="Oarlock",
        version="1",
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,  # these pages load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
    )

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", openapi_extra={"security": []}, responses={503: {"description": "Stuck"}})
    async def health() -> Response:
        """Fails when the reconciler is stuck."""
        check = service.hosting.health(service.options.stuck_after)
        body = json.dumps({"ok": check.ok, "driver": check.detail})
        return Response(body, 200 if check.ok else 503, media_type=JSON)

    for module in (_job_routes, _list_routes, _stream_routes, _host_routes):
        app.router.routes += module.router.routes  # matched directly, unlike an included router's

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """For Prometheus."""
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    add_page(app)
    for kind in (OarlockError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return Guard(app, service)


async def _explain(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        # FastAPI wraps what goes wrong while it reads a body.
        cause = error.__cause__
        if isinstance(cause, OarlockError):
            return error_reply(cause)
        response = error_reply(RefusedError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        return error_reply(_invalid(error.errors()[0]))
    if isinstance(error, ClientDisconnect):
        return error_reply(InputError("ended early", field="body"))
    if isinstance(error, OarlockError):
        return error_reply(error)
    return error_reply(RefusedError(500, "the server failed; its log says why"))


def _invalid(details: dict[str, Any]) -> InputError:
    place, *path = (str(part) for part in details["loc"] if part != "[key]")
    cause, message = details.get("ctx", {}).get("error"), details["msg"].removeprefix("Input ")
    if isinstance(cause, InputError):
        path, message = [*path, cause.field], cause.message
    elif isinstance(details.get("input"), bytes):
        message = f"send it with Content-Type: {JSON}"
    return InputError(message, field=".".join(filter(None, path)) or place)
