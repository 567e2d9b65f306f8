"""`[options.server]` in the configuration."""

import fnmatch
import os
from typing import Annotated, Self

from pydantic import Field, model_validator

from oarlock import Duration, InputError, Integer, Options, Size, Text


class ServerOptions(Options):
    """`host`, `port` and the TLS files are read at the start; the others apply when edited."""

    host: Text = Field(default="127.0.0.1", description="The address to listen on.")
    port: Annotated[Integer, Field(ge=0, le=65535)] = 8470
    names: tuple[Text, ...] = Field(default=(), description="Host names that clients may use.")
    tls_certificate: Text | None = Field(default=None, description="A PEM file, with its chain.")
    tls_key: Text | None = Field(default=None, description="Default: in the certificate's file.")
    inherit_env: tuple[Text, ...] = Field(
        default=("PATH", "HOME", "LANG", "LANGUAGE", "LC_*"),
        description="The server's variables that jobs on a local runtime get.",
    )
    env: dict[Text, Text] = Field(default_factory=dict, description="Added to those.")
    private_claims: tuple[Text, ...] = Field(
        default=(), description="Volume claims that need the grant pod-patch."
    )
    max_body: Size = Field(default=16 << 20, description="Of any request but an upload.")
    max_snapshot: Size = Field(default=256 << 20, description="Of an upload, compressed.")
    max_unpacked: Size = Field(default=2 << 30, description="Of an upload, unpacked.")
    max_files: Annotated[Integer, Field(ge=1)] = Field(default=100_000, description="In an upload.")
    stuck_after: Duration = Field(default=120.0, description="A pass this long fails /healthz.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tls_key and not self.tls_certificate:
            raise InputError("is required with tls_key", field="tls_certificate")
        for key in ("tls_certificate", "tls_key"):
            if not os.path.isabs(getattr(self, key) or "/"):
                raise InputError("must be an absolute path", field=key)
        for name in self.env:
            if not name or "=" in name:
                raise InputError(f"{name!r} is not a variable's name", field="env")
        return self

    def job_environment(self) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in self.inherit_env)
        }
        return inherited | self.env
