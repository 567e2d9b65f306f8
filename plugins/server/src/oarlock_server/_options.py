"""`[options.server]` in the configuration."""

import fnmatch
import os
from typing import Annotated, Self

from pydantic import Field, model_validator

from oarlock import Duration, InputError, Integer, Options, Size, Text


class ServerOptions(Options):
    """For `oarlock serve`.

    `host`, `port` and the TLS files are read when the server starts. Changes to the others apply
    while it runs.
    """

    host: Text = Field(default="127.0.0.1", description="The address to listen on.")
    port: Annotated[Integer, Field(ge=0, le=65535)] = Field(
        default=8470, description="The port to listen on. 0 picks a free one."
    )
    names: tuple[Text, ...] = Field(
        default=(),
        description="Host names that clients may use for the server, beside `localhost`, `host` "
        "and IP addresses.",
    )
    tls_certificate: Text | None = Field(
        default=None,
        description="The absolute path of a PEM file with the server's certificate and its chain.",
    )
    tls_key: Text | None = Field(
        default=None,
        description="The absolute path of a PEM file with the private key. Default: the "
        "certificate's file.",
    )
    inherit_env: tuple[Text, ...] = Field(
        default=("PATH", "HOME", "LANG", "LANGUAGE", "LC_*"),
        description="Which of the server's environment variables are passed to jobs on a local "
        "runtime.",
    )
    env: dict[Text, Text] = Field(
        default_factory=dict,
        description="Further environment variables for jobs on a local runtime.",
    )
    private_claims: tuple[Text, ...] = Field(
        default=(),
        description="Volume claims that only a token with the grant `pod-patch` may mount.",
    )
    max_body: Size = Field(
        default=16 << 20, description="The largest request, other than an upload of a job's code."
    )
    max_snapshot: Size = Field(
        default=256 << 20, description="The largest upload of a job's code, compressed."
    )
    max_unpacked: Size = Field(
        default=2 << 30, description="The largest upload of a job's code, once unpacked."
    )
    max_files: Annotated[Integer, Field(ge=1)] = Field(
        default=100_000, description="The most files in an upload of a job's code."
    )
    stuck_after: Duration = Field(
        default=120.0,
        description="How long the controller may take over one pass before /healthz fails.",
    )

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
