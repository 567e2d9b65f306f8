"""What a pod needs for its usage, log, `setup`, `warn_signal` and the input of `run -i`. Pure."""

import math
import shlex

from oarlock import InputError, Job, Manifest, Pod
from oarlock_kubernetes import _inside_scripts as scripts
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _relay, _setup
from oarlock_kubernetes._options import KubernetesOptions, pod_options
from oarlock_kubernetes._output_pods import add_scratch, literal

# Of the grace period, for which a replica has only the warning. TERM follows.
_WARNED_SHARE = 0.75
# Their numbers in pods, whatever system the host runs.
_SIGNALS = {"USR1": 10, "USR2": 12, "ALRM": 14, "URG": 23, "XCPU": 24}


def stdin_of(job: Job, replica: str) -> str | None:
    return job.stdin if replica == f"{next(iter(job.sizes))}-0" else None


def amend(
    options: KubernetesOptions, job: Job, pod: Pod, manifest: Manifest, *, supervised: bool
) -> None:
    """Give the supervisor its hooks."""
    spec = manifest["spec"]
    stdin, signal = stdin_of(job, pod.name), job.spec.warn_signal
    layers = reversed(pod_options(options, job.spec, pod.role))
    setup = next((layer.setup for layer in layers if layer.setup is not None), None)
    if not supervised:
        if stdin or signal or setup:
            raise InputError(
                f"cannot be used, as {pod.role} runs with no shell around it "
                "(its image's own entrypoint, or init_image)",
                field="-i" if stdin else "warn_signal" if signal else "options.kubernetes.setup",
            )
        return
    spec["containers"] = [dict(container) for container in spec["containers"]]  # may be shared
    main = next(container for container in spec["containers"] if container["name"] == names.MAIN)
    hooks = _settings(log=main.get("terminationMessagePath", "/dev/termination-log"))
    hooks += scripts.HOOKS + _relay.HOOKS
    if setup:
        hooks += _setup.hooks(setup)
    if signal:
        hooks += _warning_settings(job, pod, signal) + scripts.WARNING
    if stdin:
        hooks += _settings(attach=math.ceil(options.start_timeout))
        hooks += scripts.TERMINAL if stdin == "terminal" else scripts.PIPE
    if stdin == "terminal":
        main |= {"stdin": True, "tty": True}
    if signal or setup or stdin == "pipe":
        add_scratch(spec, main, "oarlock-run", names.RUN_DIR)
    shell, flag, supervisor, *words = main["command"]
    main["command"] = [shell, flag, literal(hooks) + supervisor, *words]


def _warning_settings(job: Job, pod: Pod, signal: str) -> str:
    grace_period = job.spec.grace_period if pod.grace_period is None else pod.grace_period
    left = job.time_left
    return _settings(
        signal=signal,
        number=_SIGNALS[signal],
        patience=round(100 * grace_period * _WARNED_SHARE),  # as /proc/uptime counts
        timeout="" if left is None else math.ceil(left),
        warn_at="" if left is None else max(0, math.ceil(left - job.spec.warn_seconds)),
    )


def _settings(**settings: object) -> str:
    return "".join(f"oarlock_{key}={shlex.quote(str(value))}\n" for key, value in settings.items())
