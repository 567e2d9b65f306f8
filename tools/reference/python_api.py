"""The page of public Python names. Griffe reads their signatures and docstrings from the source."""

import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import griffe

from tools.reference.first_party import ROOT
from tools.reference.markdown import Page, link

INTRODUCTION = """
    This page lists every public Python name of Oarlock and its own plugins. Anything else is
    private, and may change in any release. To run jobs from Python, start with [`Client`](#client)
    and [Commands](../commands.md), or with [`Executor`](#executor) and
    [Python functions](../functions.md). To write a plugin, start with the
    [tutorial](../tutorial.md).
"""
# The names of `oarlock` are grouped by the package that defines them.
GROUPS = {
    "_client": "Clients",
    "_model": "Data and errors",
    "_contracts": "Plugin contracts",
    "": "Helpers for plugins",
}
WIDTH = 88
SECTION = re.compile(r"^(Args|Attributes|Raises|Returns|Yields):\n((?: {4}.*\n?)+)", re.MULTILINE)
# Methods that only click calls.
HIDDEN = {"JobFlags.invoke", "JobFlags.parse_args"}


def page() -> Page:
    result = Page("Python API reference", INTRODUCTION)
    sources = [ROOT / "core/src", *sorted(ROOT.glob("plugins/*/src"))]
    loader = griffe.GriffeLoader(search_paths=sources, allow_inspection=False)
    for source in sources:
        for package in source.glob("oarlock*/__init__.py"):
            loader.load(package.parent.name, try_relative_path=False)
    sections: dict[str, dict[str, griffe.Object]] = {
        f"`oarlock`: {title.lower()}": {} for title in GROUPS.values()
    }
    for module in (name for source in sources for name in _public_modules(source)):
        for name in sorted(getattr(import_module(module), "__all__", ()), key=str.lower):
            found = loader.modules_collection[module].members[name]
            found = found.final_target if found.is_alias else found
            group = GROUPS.get(found.path.split(".")[1], GROUPS[""]).lower()
            title = f"`oarlock`: {group}" if module == "oarlock" else f"`{module}`"
            sections.setdefault(title, {})[name] = found
    result.add("\n".join(f"- {link(title)}" for title in sections))
    for title, names in sections.items():
        result.heading(2, title)
        result.add(", ".join(link(f"`{name}`") for name in names))
        for name, found in names.items():
            result.heading(3, f"`{name}`")
            if isinstance(found, griffe.Class):
                _class(result, name, found)
            else:
                result.code("python", _declaration(name, found))
                _describe(result, found)
    return result


def _public_modules(source: Path) -> Iterator[str]:
    for parts in sorted(p.parent.relative_to(source).parts for p in source.rglob("__init__.py")):
        if parts[0].startswith("oarlock") and not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def _describe(result: Page, found: griffe.Object | griffe.Alias) -> None:
    text = found.docstring.value if found.docstring else ""
    result.add(result.described(found.path, SECTION.sub(_as_list, text).strip()))


def _as_list(section: re.Match[str]) -> str:
    title, body = section[1], textwrap.dedent(section[2])
    if title in ("Returns", "Yields"):
        return f"{title}: {' '.join(body.split())}\n"
    items = (" ".join(item.split()) for item in re.split(r"\n(?=\S)", body))
    lines = (re.sub(r"^([\w*, ]+):", r"`\1`:", item) for item in items)
    return f"{title}:\n\n" + "".join(f"- {line}\n" for line in lines)


def _class(result: Page, owner: str, cls: griffe.Class) -> None:
    """With its own members, and those of its private bases, which have no section of their own."""
    members: dict[str, griffe.Object | griffe.Alias] = {}
    inherited: set[str] = set()
    for base in reversed(cls.mro()):
        if _is_listed(base):
            inherited |= base.all_members.keys()
        else:
            members |= base.members
    members = {name: one for name, one in members.items() if name not in inherited} | cls.members
    members = {name: one for name, one in members.items() if not name.startswith("_")}
    attributes = [one for one in members.values() if _is_data(one)]
    is_job_file = owner in ("JobSpec", "RoleSpec")
    body = [] if is_job_file else [_attribute(one) for one in attributes]
    # A dataclass's constructor, which Griffe makes up, only repeats the attributes.
    if isinstance(init := cls.members.get("__init__"), griffe.Function) and init.lineno:
        body.append(_signature("__init__", init, ""))
    result.code("python", "\n".join([f"class {owner}{_bases(cls)}", *body]).replace("\n", "\n    "))
    _describe(result, cls)
    if is_job_file:
        result.add("Its attributes are the keys in the [job file reference](job-file.md).")
    for name, member in members.items():
        if member in attributes or name.startswith("test_") or f"{owner}.{name}" in HIDDEN:
            continue
        if name in inherited and not member.docstring:
            continue  # the base class describes it
        # Without the word, `Observer.context` would take the anchor of `ObserverContext`.
        result.heading(4, f"`{owner}.{name}`" + (" attribute" if member.is_attribute else ""))
        result.code("python", _declaration(name, member))
        _describe(result, member)


def _bases(cls: griffe.Class) -> str:
    """In place of a private base, its nearest public one."""
    ours = {base.name: base for base in cls.mro()}
    names = []
    for name in map(str, cls.bases):
        if name in ours:
            names += [base.name for base in [ours[name], *ours[name].mro()] if _is_listed(base)][:1]
        else:
            names.append(name)
    return f"({', '.join(names)})" if names else ""


def _is_listed(cls: griffe.Class) -> bool:
    return cls.name in import_module(cls.package.name).__all__


def _is_data(member: griffe.Object | griffe.Alias) -> bool:
    return member.is_attribute and not member.docstring


def _attribute(member: griffe.Object | griffe.Alias) -> str:
    assert isinstance(member, griffe.Attribute)
    text = f"{member.name}: {member.annotation}" if member.annotation else member.name
    # What `__init__` assigns is no default, and neither is a call such as `field(...)`.
    if member.value is None or isinstance(member.value, griffe.ExprCall):
        return text
    with_value = f"{text} = {member.value}"
    is_assigned = member.source.startswith("self.")
    return text if is_assigned or len(with_value) > WIDTH else with_value


def _declaration(name: str, found: griffe.Object | griffe.Alias) -> str:
    if isinstance(found, griffe.Function):
        marks = sorted(found.labels & {"abstractmethod", "classmethod", "staticmethod"})
        returns = f" -> {found.returns}" if found.returns else ""
        return "".join(f"@{mark}\n" for mark in marks) + _signature(name, found, returns)
    return _attribute(found)


def _signature(name: str, function: griffe.Function, returns: str) -> str:
    kinds, words = griffe.ParameterKind, []
    stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}
    parameters = [one for one in function.parameters if one.name not in ("self", "cls")]
    for previous, one in zip([None, *parameters], parameters, strict=False):
        before = previous and previous.kind
        if before is kinds.positional_only and one.kind is not before:
            words.append("/")
        if one.kind is kinds.keyword_only and before not in (one.kind, kinds.var_positional):
            words.append("*")
        word = (
            stars.get(one.kind, "") + one.name + (f": {one.annotation}" if one.annotation else "")
        )
        has_default = one.default is not None and one.kind not in stars
        words.append(f"{word} = {one.default}" if has_default else word)
    if parameters and parameters[-1].kind is kinds.positional_only:
        words.append("/")
    # Where a method is named `list`, the source has to spell that type `builtins.list`.
    *words, returns = (text.replace("builtins.", "") for text in (*words, returns))
    line = f"{name}({', '.join(words)}){returns}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){returns}"])
