"""The installed scheduler's configuration, which is a ConfigMap in another namespace."""

import contextlib

import oarlock_kubernetes
from oarlock import (
    Check,
    FrameworkVersion,
    InputError,
    NotFoundError,
    RuntimeClient,
    Verb,
    VerbContext,
)
from oarlock_volcano_gang._objects import QUEUE, cluster

_CONFIG_MAP = FrameworkVersion("ConfigMap", "v1")
_KEY = "volcano-scheduler.conf"


def installed_settings(runtime: RuntimeClient, config_map: str) -> str:
    """Its text. `config_map` is NAMESPACE/NAME; `NotFoundError` says why it cannot be read."""
    namespace, name = config_map.split("/")
    options = cluster(runtime).options.model_copy(update={"namespace": namespace})
    with contextlib.closing(type(runtime)(runtime.context, options)) as there:
        try:
            found = there.get(_CONFIG_MAP, name) or {}
        except oarlock_kubernetes.ApiError as error:
            if error.status != 403:
                raise
            fix = "apply the Volcano plugin's rbac.yaml"
            raise NotFoundError(f"may not get the ConfigMap {config_map}; {fix}") from None
    if _KEY not in found.get("data", {}):
        fix = "set [options.volcano] config_map"
        raise NotFoundError(f"no ConfigMap {config_map} has a {_KEY}; {fix}")
    return str(found["data"][_KEY])


class VolcanoSettings(Verb):
    """For `oarlock extender config`. None unless a runtime's gang scheduler is Volcano."""

    name = "volcano-settings"

    def run(self, context: VerbContext, arguments: object) -> str | None:
        gangs = context.gang_schedulers("volcano")
        found = {installed_settings(gang.runtime, gang.options.config_map) for gang in gangs}
        if len(found) > 1:
            raise InputError("the runtimes' Volcano schedulers differ; pass one's with --from")
        return next(iter(found), None)


def check_capacity_plugin(runtime: RuntimeClient, config_map: str) -> Check:
    """No other plugin reads a queue's `deserved`."""
    import yaml

    name, needed = "capacity plugin", "a queue's min (deserved) needs Volcano's capacity plugin"
    try:
        tiers = yaml.safe_load(installed_settings(runtime, config_map))["tiers"]
        plugins = {plugin["name"] for tier in tiers for plugin in tier["plugins"]}
    except NotFoundError as error:
        return Check(name, True, f"{needed}, and it is not known whether that is on: {error}")
    except (yaml.YAMLError, KeyError, TypeError):
        return Check(name, False, f"the {_KEY} in ConfigMap {config_map} has no tiers of plugins")
    if "capacity" in plugins:
        return Check(name, True, "is on")
    queues = runtime.list(QUEUE, cluster(runtime).labels())
    affected = [q["metadata"]["name"] for q in queues if q.get("spec", {}).get("deserved")]
    ignored = f", so Volcano ignores that of {', '.join(affected)}" if affected else ""
    fix = f"put it in place of proportion in ConfigMap {config_map}"
    return Check(name, not affected, f"{needed}, which is off{ignored}; {fix}")
