"""`oarlock extender`."""

from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

import click
from pydantic import ValidationError

import oarlock
from oarlock_extender._client import Extender
from oarlock_extender._options import check_url, is_loopback
from oarlock_extender._verbs import GPU_RESOURCE, USER_KEY

_Command = TypeVar("_Command", bound=Callable[..., None])
_PORT = 8713


def _positive(kind: Any) -> Callable[[click.Context, click.Parameter, str], Any]:
    def parse(_context: click.Context, _parameter: click.Parameter, text: str) -> Any:
        from pydantic import TypeAdapter

        try:
            value = TypeAdapter(kind).validate_python(text)
        except ValidationError as error:
            raise click.BadParameter(str(error.errors()[0]["ctx"]["error"])) from None
        if value <= 0:
            raise click.BadParameter("must be more than 0")
        return value

    return parse


def _shared_options(command: _Command) -> _Command:
    """What the server and Volcano's configuration must agree on."""
    for option in (
        click.option(
            "--timeout",
            default="2s",
            metavar="DURATION",
            callback=_positive(oarlock.Duration),
            help="How long one call of a policy may take.",
        ),
        click.option(
            "--on-error",
            type=click.Choice(["refuse", "permit"]),
            default="refuse",
            help="The answer of a policy that raises or overruns.",
        ),
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=_PORT,
            help="The port; 0 picks a free one.",
        ),
    ):
        command = option(command)
    return command


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.option(
    "--host", default="127.0.0.1", help="The address to listen on. There is no authentication."
)
@_shared_options
@click.option(
    "--max-body",
    default="64Mi",
    metavar="SIZE",
    callback=_positive(oarlock.Size),
    help="The largest request; a larger one gets HTTP status 413.",
)
@click.option(
    "--gpu-resource",
    default=GPU_RESOURCE,
    help="The Kubernetes resource that policies see as `gpu`.",
)
@click.option("--user-key", default=USER_KEY, help="The label or annotation that names a user.")
@click.pass_context
def extender(
    context: click.Context,
    host: str,
    port: int,
    on_error: str,
    timeout: float,
    max_body: int,
    gpu_resource: str,
    user_key: str,
) -> None:
    """Answer a Volcano scheduler from the configured policies.

    Serves POST /VERB and GET /healthz until it is stopped.
    """
    if context.invoked_subcommand:
        shared = {"port": port, "on_error": on_error, "timeout": timeout}
        context.default_map = {context.invoked_subcommand: shared}
        return
    from oarlock_extender._server import Application, http_server, listen
    from oarlock_extender._views import Views

    policies = _policies(context.obj, host, port)
    application = Application(
        policies,
        Views(gpu_resource, user_key),
        timeout=timeout,
        permit_on_error=on_error == "permit",
        max_body=max_body,
    )
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not is_loopback(address):
            click.echo("warning: anyone who can reach this port can call the policies", err=True)
        names = ", ".join(policy.name for policy in policies) or "none"
        address = f"[{address}]" if ":" in address else address
        click.echo(f"serving http://{address}:{port} (policies: {names})", err=True)
        http_server(application).run([listener])


@extender.command()
@click.option("--url", help="The server, as Volcano reaches it.  [default: loopback, at --port]")
@click.option(
    "--from",
    "source",
    type=click.File("rb"),
    help="The volcano-scheduler.conf to amend, or its ConfigMap; - is standard input.  "
    "[default: the cluster's]",
)
@_shared_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.pass_obj
def config(
    client: "oarlock.Client",
    url: str | None,
    source: BinaryIO | None,
    port: int,
    on_error: str,
    timeout: float,
    as_json: bool,
) -> None:
    """Print Volcano's scheduler configuration, amended to ask these policies."""
    import yaml

    from oarlock_extender._volcano_config import VolcanoConfig

    try:
        url = check_url(f"http://127.0.0.1:{port}" if url is None else url)
    except oarlock.InputError as error:
        raise oarlock.InputError(error.message, field="--url") from None
    policies = _policies(client, *_endpoint(url))
    volcano = VolcanoConfig(
        policies,
        url,
        timeout=timeout,
        permit_on_error=on_error == "permit",
        installed=_installed(client, source),
    )
    for caution in volcano.cautions():
        click.echo(f"note: {caution}", err=True)
    if as_json:
        oarlock.print_json(volcano.settings())
    else:
        click.echo(yaml.safe_dump(volcano.settings(), sort_keys=False), nl=False)


def _installed(client: "oarlock.Client", source: BinaryIO | None) -> oarlock.Manifest | None:
    from oarlock_extender._volcano_config import parse_settings

    text = source.read() if source else _from_cluster(client)
    if text is None:
        note = "This amends Volcano's defaults. To keep a site's settings, pass them with --from."
        click.echo(f"note: {note}", err=True)
        return None
    try:
        return parse_settings(text)
    except oarlock.InputError as error:
        where = "--from" if source else "Volcano's ConfigMap"
        raise oarlock.InputError(error.message, field=where) from None


def _from_cluster(client: "oarlock.Client") -> str | None:
    if not any(each.name == "volcano-gang" and not each.error for each in client.plugins()):
        return None
    try:
        text: str | None = client.call("volcano-settings")
    except oarlock.OarlockError as error:
        click.echo(f"note: Volcano's installed settings cannot be read: {error}", err=True)
        return None
    return text


def _policies(client: "oarlock.Client", host: str, port: int) -> list[oarlock.Policy]:
    """Without a client of this very server, which one configuration may well have."""
    policies = []
    for policy in client.policies():
        if isinstance(policy, Extender):
            its_host, its_port = _endpoint(policy.options.urlPrefix)
            if its_port == port and (its_host == host or is_loopback(its_host)):
                click.echo("note: policy extender is left out: it calls this server", err=True)
                continue
        policies.append(policy)
    return policies


def _endpoint(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
