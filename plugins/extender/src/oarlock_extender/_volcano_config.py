"""A Volcano scheduler's configuration, with the extender in it."""

import copy
import math
from collections.abc import Sequence

import yaml

from oarlock import InputError, Manifest, Policy
from oarlock_extender._client import verbs_of
from oarlock_extender._verbs import METHODS

_EVICTIONS = {"preemptable", "reclaimable"}
_ADVISORY = {"onSessionOpen", "onSessionClose", "prioritize"}
_SPARE_SECONDS = 3
# What Volcano's installer puts in place.
_DEFAULT: Manifest = {
    "actions": "enqueue, allocate, backfill",
    "tiers": [
        {
            "plugins": [
                {"name": name, **({"enablePreemptable": False} if name in ("gang", "drf") else {})}
                for name in tier.split()
            ]
        }
        for tier in (
            "priority gang conformance",
            "overcommit drf predicates proportion nodeorder binpack",
        )
    ],
}


def parse_settings(text: str | bytes) -> Manifest:
    """From the scheduler's configuration file, or from the ConfigMap that holds it."""
    try:
        settings = yaml.safe_load(text)
        if settings.get("kind") == "ConfigMap":
            settings = yaml.safe_load(settings["data"]["volcano-scheduler.conf"])
        if [plugin["name"] for tier in settings["tiers"] for plugin in tier["plugins"]]:
            return dict(settings)
    except yaml.YAMLError as error:
        raise InputError(f"is not valid YAML: {error}") from None
    except (AttributeError, KeyError, TypeError):
        pass
    raise InputError("is not a volcano-scheduler.conf with tiers of plugins, or its ConfigMap")


class VolcanoConfig:
    def __init__(
        self,
        policies: Sequence[Policy],
        url: str,
        *,
        timeout: float,
        permit_on_error: bool,
        installed: Manifest | None = None,
    ) -> None:
        self._installed = installed or _DEFAULT
        self._verbs = {verb for policy in policies for verb in verbs_of(policy)}
        # An outage need stop nothing where no policy can refuse.
        self._ignorable = permit_on_error or self._verbs <= _ADVISORY
        self._arguments = {
            "urlPrefix": url,
            # The server must give up on its policies before Volcano gives up on the server.
            "httpTimeout": f"{math.ceil(timeout * len(policies)) + _SPARE_SECONDS}s",
            **{f"{verb}Verb": verb for verb in METHODS if verb in self._verbs},
            "ignorable": self._ignorable,
        }

    def settings(self) -> Manifest:
        settings = copy.deepcopy(self._installed)
        tiers = settings["tiers"]
        for tier in tiers:
            tier["plugins"] = [each for each in tier["plugins"] if each["name"] != "extender"]
        old, ours = self._old_extender(), {f"extender.{verb}Verb" for verb in METHODS}
        arguments = {k: v for k, v in (old.get("arguments") or {}).items() if k not in ours}
        arguments |= {f"extender.{key}": value for key, value in self._arguments.items()}
        extender = {"name": "extender", "arguments": arguments}
        if self._verbs.isdisjoint(_EVICTIONS):
            tiers[-1]["plugins"].append(extender)
        else:
            # The first tier with victims wins, and a later one may overrule "none".
            tiers[0]["plugins"].append(extender)
            for plugin in (each for tier in tiers[1:] for each in tier["plugins"]):
                plugin |= {"enablePreemptable": False, "enableReclaimable": False}
        return settings

    def _old_extender(self) -> Manifest:
        plugins = (each for tier in self._installed["tiers"] for each in tier["plugins"])
        return next((each for each in plugins if each["name"] == "extender"), {})

    def cautions(self) -> list[str]:
        verbs, ignorable, down = self._verbs, self._ignorable, "While the server is down,"
        evicts = not verbs.isdisjoint(_EVICTIONS)
        actions = {action.strip() for action in str(self._installed.get("actions")).split(",")}
        old_url = (self._old_extender().get("arguments") or {}).get("extender.urlPrefix")
        cases = {
            f"Volcano calls only one extender, so this replaces the one at {old_url}.": (
                old_url not in (None, self._arguments["urlPrefix"])
            ),
            "No policy is on, so Volcano has nothing to ask.": not verbs,
            "Volcano evicts only if you add preempt or reclaim to its actions.": (
                evicts and actions.isdisjoint(("preempt", "reclaim"))
            ),
            f"{down} Volcano skips every policy, because onSessionOpen fails.": (
                not ignorable and "onSessionOpen" in verbs
            ),
            f"{down} nothing is bound, because jobReady fails.": ignorable and "jobReady" in verbs,
            f"{down} jobs are admitted without the second tier's quota checks.": (
                ignorable and evicts and "jobEnqueueable" in verbs
            ),
            "Volcano before v1.12 crashes if a prioritize call fails.": (
                not ignorable and "prioritize" in verbs
            ),
        }
        return [caution for caution, applies in cases.items() if applies]
