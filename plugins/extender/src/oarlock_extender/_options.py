"""`[policies.extender]`, and the checks on an extender's address."""

import ipaddress
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from oarlock import Duration, InputError, Options, Text
from oarlock_extender._verbs import GPU_RESOURCE


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not url.isprintable() or not set(url).isdisjoint(" ?#"):
        raise InputError("is not an HTTP address; write one like http://127.0.0.1:8713")
    return url.rstrip("/")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class ExtenderOptions(Options):
    """Asks an HTTP server that speaks Volcano's extender protocol, with Volcano's own keys.

    The value of each key that ends in `Verb` is a path. A verb that is not set is never called.
    """

    urlPrefix: Text = Field(
        description="The server's address. Each call is a POST to it, followed by a slash and the"
        " verb's path."
    )
    httpTimeout: Duration = Field(default=1.0, gt=0, description="How long one call may take.")
    ignorable: bool = Field(
        default=False, description="Whether scheduling goes on when a call fails."
    )
    managedResources: tuple[Text, ...] = Field(
        default=(),
        description="If set, the server is asked only about replicas that request one of these "
        "resources.",
    )
    gpuResource: Text = Field(
        default=GPU_RESOURCE, description="The name that the resource `gpu` has in requests."
    )
    onSessionOpenVerb: Text = Field(
        default="", description="The path to call when a scheduling pass begins."
    )
    onSessionCloseVerb: Text = Field(
        default="", description="The path to call when a scheduling pass ends."
    )
    jobEnqueueableVerb: Text = Field(
        default="", description="The path that says whether a job may be admitted."
    )
    queueOverusedVerb: Text = Field(
        default="", description="The path that says whether a queue has had its share."
    )
    predicateVerb: Text = Field(
        default="", description="The path that says whether a replica may go on a node."
    )
    prioritizeVerb: Text = Field(
        default="", description="The path that scores the nodes for a replica."
    )
    jobReadyVerb: Text = Field(
        default="", description="The path that says whether a job may start."
    )
    preemptableVerb: Text = Field(
        default="",
        description="The path that says which replicas may be evicted in the same queue.",
    )
    reclaimableVerb: Text = Field(
        default="", description="The path that says which replicas may be evicted in other queues."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_prefix(cls, data: Any) -> Any:
        """TOML reads an unquoted `extender.urlPrefix` as a key of a nested table."""
        if not isinstance(data, dict):
            return data
        plain = {}
        for key, value in data.items():
            nested = key == "extender" and isinstance(value, dict)
            for written, given in value.items() if nested else [(key, value)]:
                name = str(written).removeprefix("extender.")
                if name in plain:
                    raise InputError("is given twice; keep one", field=name)
                plain[name] = given
        return plain

    _check_url = field_validator("urlPrefix")(check_url)

    def path(self, verb: str) -> str:
        return str(getattr(self, f"{verb}Verb"))
