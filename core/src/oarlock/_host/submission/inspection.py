"""Checks what a job asks of the inside of its replicas: input, a warning signal, preloading."""

from collections.abc import Sequence

from oarlock._contracts.runtime import RuntimeClient
from oarlock._host.host import Host
from oarlock._model.duration import format_duration
from oarlock._model.errors import InputError
from oarlock._model.spec import STDIN, JobSpec
from oarlock._plugins.names import how_to_install


def check_inspection(host: Host, runtime: RuntimeClient, spec: JobSpec, *, remote: bool) -> None:
    needs_plugin = f"needs the inspect plugin: {how_to_install('plugin', 'inspect')}"
    if STDIN in spec.annotations and (remote or runtime.name != "local"):
        if "attach" not in runtime.capabilities:
            raise InputError(f"a {runtime.name} runtime cannot give replicas input", field="-i")
        if not host.plugins.inspector:
            raise InputError(needs_plugin, field="-i")
    if spec.preload and not host.plugins.inspector:
        raise InputError(needs_plugin, field="preload")
    if spec.warn_signal and "warn_signal" not in runtime.capabilities:
        raise InputError(f"a {runtime.name} runtime cannot send it", field="warn_signal")
    if spec.warn_before and not spec.warn_signal:
        raise InputError('needs a signal to send, as in warn_signal = "USR1"', field="warn_before")
    if spec.warn_before and spec.timeout and spec.warn_before >= spec.timeout:
        message = f"must be shorter than the timeout of {format_duration(spec.timeout)}"
        raise InputError(message, field="warn_before")


def inspection_warnings(host: Host, spec: JobSpec) -> Sequence[str]:
    inspector = host.plugins.inspector
    return inspector.check(spec) if inspector else ()
