"""Replaces the host names of a Job's or a JobSet's pods, even where variables build them."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

from oarlock import InputError
from oarlock_manifests._draft import Draft
from oarlock_manifests._fields import Fields, shown
from oarlock_manifests._references import text_of, variable
from oarlock_manifests._template import INDEX_KEY, Template

_VARIABLE = r"\$\(\w++\)|\$\{\w++\}|\$[A-Za-z_]\w*+"
# What could be a host's name, but not a part of a path or of a flag.
_WORD = re.compile(
    rf"(?:(?<![\w./$-])|(?<=://)|(?<=:-))(?!-)(?:[a-z0-9.-]|{_VARIABLE}){{1,256}}+(?!\w)"
)
_ASSIGNMENT = re.compile(r"""(?<![\w$-])([A-Za-z_]\w*+)\+?=["']?([^\s;"']*+)""")
_CLUSTER = r"(?:\.[^.]+(?:\.svc(?:\.cluster\.local)?)?)?\.?"
_NAME = re.compile(rf"(?P<job>[a-z0-9.-]+)-(?P<index>[0-9]{{1,4}}|{_VARIABLE})")
_OWN_NAME = re.compile(
    r"\$\{HOSTNAME(?:[#%/]|:[ 0-9(])|(?:\bhostname\)|\$\{?HOSTNAME\}?)\"? ?(?:\||==? )|hostname ?\|"
)
_NAME_KEPT = re.compile(r"""\b(\w{1,64})=["']?(?:\$\(hostname\b|`hostname\b|\$\{?HOSTNAME\b)""")
_CUT = re.compile(r"""\$\{(\w++)(?:[#%/]|:[ 0-9(])|\$\{?(\w++)\}?"? ?\|(?!\|)""")
_LONGEST = 512
_OWN_INDEX = "$(OARLOCK_INDEX)"


@dataclass(frozen=True)
class Hosts:
    """The pods `JOB-0` to `JOB-(size - 1)`, which are the role's replicas from `first` on."""

    job: str
    draft: Draft
    role: str
    first: int
    size: int
    subdomain: str
    indexed: bool = True

    def reference(self, index: int) -> str:
        return f"$(OARLOCK_HOST_{variable(self.role)}_{self.first + index})"


def replace_hosts(draft: Draft, jobs: Sequence[Hosts]) -> None:
    """`jobs` are all of the manifest's, even those that run before or after this draft."""
    named = {each.job: each for each in jobs if each.indexed}
    services = cache(partial(_pod_behind, draft, jobs))
    for role, template in draft.roles.items():
        _Replacer(draft, role, template, named, services).run()
    _allot_master_port(draft)


def _allot_master_port(draft: Draft) -> None:
    """So that two such jobs can share a machine. Only where nothing else counts on the number."""
    templates = [each for each in draft.roles.values() if "MASTER_PORT" in each.env]
    pairs = {(each.env.get("MASTER_ADDR", ""), each.env["MASTER_PORT"]) for each in templates}
    host, port = pairs.pop() if len(pairs) == 1 else ("", "")
    if not (re.fullmatch(r"\$\(OARLOCK_HOST_\w+\)", host) and port.isdigit()):
        return
    for each in draft.roles.values():
        env = {name: value for name, value in each.env.items() if name != "MASTER_PORT"}
        if port in str([each.words, env, each.pod, each.sidecars, each.main | {"ports": None}]):
            return
    for each in templates:
        each.env["MASTER_PORT"] = host.replace("_HOST_", "_PORT_", 1)
    draft.warn("env[MASTER_PORT]", "is replaced by a port that is allocated for the attempt")


class _Replacer:
    def __init__(
        self,
        draft: Draft,
        role: str,
        template: Template,
        jobs: Mapping[str, Hosts],
        services: Callable[[str], tuple[Hosts, int] | None],
    ) -> None:
        self._draft, self._role, self._template = draft, role, template
        self._jobs, self._services = jobs, services
        self._values: dict[str, str] = {}
        for name, value in template.env.items():
            self._values[name] = self._resolve(value)
        assigned = _ASSIGNMENT.findall(template.words)
        counts = Counter(name for name, _ in assigned)
        for name in re.findall(r"\b(?:for|read(?: -r)?) +(\w+)", template.words):
            counts[name] += 2
        for name, value in assigned:
            # A counter, or anything else that the script changes, has no one value.
            if counts[name] == 1 and name not in self._values and not value.isdigit():
                self._values[name] = self._resolve(value)
            else:
                self._values.pop(name, None)

    def run(self) -> None:
        template, warn = self._template, self._draft.warn
        template.env = {name: self._replace(text, name) for name, text in template.env.items()}
        template.rewrite(lambda word: self._replace(word, ""))
        if index := template.stamped.get(INDEX_KEY):
            template.rewrite(lambda word: word.replace("${HOSTNAME##*-}", index))
        cut = {first or second for first, second in _CUT.findall(template.words)}
        if _OWN_NAME.search(template.words) or cut & {*_NAME_KEPT.findall(template.words)}:
            warn(template.path, "its command reads the pod's host name, which is another here")
        texts = [(field, text_of(container)) for field, container in template.other_containers()]
        texts.append((template.path, " ".join([template.words, *template.env.values()])))
        for field, text in texts:
            if name := self._left_in(text):
                warn(field, f"names a pod as in {shown(name)}, which will not resolve")
        if template.subdomain:
            message = "pods' names are replaced in the command and env, but not in the job's code"
            warn(f"{template.path}.template.spec.subdomain", message)

    def _resolve(self, text: str) -> str:
        if len(text) > _LONGEST:
            return "?"
        text = re.sub(_VARIABLE, lambda m: self._values.get(m[0].strip("$(){}"), m[0]), text)
        return text if len(text) <= _LONGEST else "?"

    def _replace(self, text: str, key: str) -> str:
        """`key` is the variable whose value it is, or empty for the command."""

        def replaced(match: re.Match[str]) -> str:
            if re.fullmatch(_VARIABLE, match[0]):  # its own value is replaced
                return match[0]
            # Without a domain, the same word may as well be the name of a run or a file.
            before = text[max(0, match.start() - 32) : match.start()]
            as_host = bool(
                re.match(r":[0-9$]", text[match.end() : match.end() + 2])
                or re.search(r"(?i)(addr(ess)?|host|endpoint|_ip)[= \"']{0,2}$", key + before)
            )
            new = self._host(self._resolve(match[0]), as_host=as_host, in_shell=not key)
            if new:
                message = f"{shown(match[0])} is replaced by that replica's host"
                self._draft.warn(self._template.path, message)
            return new or match[0]

        return _WORD.sub(replaced, text)

    def _host(self, name: str, *, as_host: bool, in_shell: bool) -> str | None:
        first, dot, domain = name.partition(".")
        is_host = (as_host or ".svc" in name) and re.fullmatch(_CLUSTER, dot + domain)
        if is_host and (behind := self._services(first)):
            hosts, number = behind
            return self._reachable(hosts, name).reference(number)
        if not (pod := _NAME.fullmatch(first)) or pod["job"] not in self._jobs:
            return None
        hosts, index = self._jobs[pod["job"]], pod["index"]
        in_domain = hosts.subdomain and re.fullmatch(re.escape(hosts.subdomain) + _CLUSTER, domain)
        if not (in_domain or (as_host and not dot)):
            return None
        if index.isdigit():
            exists = int(index) < hosts.size
            return self._reachable(hosts, name).reference(int(index)) if exists else None
        if index == _OWN_INDEX and hosts.role == self._role and not hosts.first:
            return "$(OARLOCK_HOST)"
        if in_shell and not index.startswith("$("):
            every = f"$(OARLOCK_HOSTS_{variable(self._reachable(hosts, name).role)})"
            return f"$$(echo {every}, | cut -d, -f$$(({index} + {hosts.first + 1})))"
        return None

    def _reachable(self, hosts: Hosts, name: str) -> Hosts:
        if hosts.draft is not self._draft or "sweep" in hosts.draft.keys:
            message = f"names the pod {shown(name)}, which need not run at the same time as it"
            raise InputError(f"{message}; have them run together", field=self._template.path)
        return hosts

    def _left_in(self, text: str) -> str | None:
        for word in re.findall(r"[^\s\"',=:]++", text.replace("://", " ")):
            first, _, domain = self._resolve(word).partition(".")
            if domain and "." in word:
                stems = (first[:at] for at, letter in enumerate(first) if letter == "-")
                hosts = next(filter(None, map(self._jobs.get, stems)), None)
                if hosts and domain.partition(".")[0] == hosts.subdomain:
                    return str(word)
                # A JobSet's names begin and end with its own.
                if first.startswith(f"{self._draft.name}-") and domain == self._draft.name:
                    return str(word)
        return None


def _pod_behind(draft: Draft, jobs: Sequence[Hosts], name: str) -> tuple[Hosts, int] | None:
    """If the file has such a Service and it stands for one pod: that pod's Job and index."""
    service = draft.neighbours.get("Service", name) or {}
    spec = Fields(service.get("spec"), f"Service {name}: spec")
    selector = spec.text_table("selector")
    ports = [(port.take("port"), port.take("targetPort")) for port in spec.tables("ports")]
    if not selector or any(target not in (None, port) for port, target in ports):
        return None
    index = selector.pop(INDEX_KEY, "")
    selected = [hosts for hosts in jobs if _selects(selector, hosts)]
    if len(selected) != 1:
        return None
    [hosts] = selected
    if not index:
        return (hosts, 0) if hosts.size == 1 else None
    exists = re.fullmatch("[0-9]{1,4}", index) and int(index) < hosts.size
    return (hosts, int(index)) if exists else None


def _selects(selector: Mapping[str, str], hosts: Hosts) -> bool:
    template = hosts.draft.roles[hosts.role]
    labels = {**template.labels, **template.stamped}
    return all(labels.get(key) == value for key, value in selector.items())
