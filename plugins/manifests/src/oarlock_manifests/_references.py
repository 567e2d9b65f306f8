"""Where a template's commands and values count on the operator: its pod names and variables."""

import json
import re
from collections.abc import Callable, Collection, Mapping

from oarlock_manifests._fields import shown
from oarlock_manifests._template import Template

WarnOf = Callable[[str, str], None]


def variable(role: str) -> str:
    return role.upper().replace("-", "_")


class PodNames:
    """The operator's, which do not resolve under Oarlock. `prefixes` lead to role names."""

    def __init__(
        self, job: str, prefixes: Mapping[str, str], roles: Mapping[str, Template]
    ) -> None:
        self._prefixes = prefixes
        self._roles = roles
        known = "|".join(map(re.escape, prefixes)) if job and prefixes else "(?!)"
        self.pattern = re.compile(
            rf"""(?:(?<![^\s=,"'@])|(?<=://))({known})-([0-9]{{1,4}})"""
            rf"""(?:\.{re.escape(job)})?(?:(?:\.[a-z0-9-]+)?\.svc(?:\.cluster\.local)?)?"""
            r"""(?=$|[\s:,"';])"""
        )

    def replace(self, template: Template, warn: WarnOf) -> None:
        """In the replica's own container."""

        def reference(match: re.Match[str]) -> str:
            role = self._prefixes[match[1]]
            if role not in self._roles or int(match[2]) >= self._roles[role].replicas:
                return match[0]
            warn(template.path, f"{shown(match[0])} is replaced by that replica's host")
            return f"$(OARLOCK_HOST_{variable(role)}_{int(match[2])})"

        def replaced(text: str) -> str:
            return self.pattern.sub(reference, text)

        template.env = {name: replaced(value) for name, value in template.env.items()}
        template.rewrite(replaced)


def check_other_containers(
    template: Template, pods: PodNames, variables: Collection[str], folder: str | None, warn: WarnOf
) -> None:
    """Sidecars and init containers pass as they are, without the `variables` or host `folder`."""
    for field, container in template.other_containers():
        text = text_of(container)
        lacking = [
            name
            for name in dict.fromkeys(re.findall(r"\$[({]?(\w+)", text))
            if name in variables and f'"name": "{name}"' not in text
        ]
        lacking += [folder] if folder and folder in text else []
        if lacking:
            warn(field, f"uses {', '.join(lacking)}, which only the main container gets")
        if found := pods.pattern.search(text):
            warn(field, f"names the pod {found[0]}, which will not resolve")


def text_of(container: Mapping[str, object]) -> str:
    """Its command and variables, to search in."""
    parts = [container.get(part) for part in ("command", "args", "env")]
    return re.sub(r'\\[nt]|\\(?=")', " ", json.dumps(parts))
