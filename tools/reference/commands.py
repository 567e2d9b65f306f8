"""The page of commands and their flags."""

import inspect
import textwrap
from collections.abc import Iterable, Iterator

import click

from oarlock._cli.main import _MODULES, _built_in, cli
from oarlock._plugins.registry import Registry
from tools.reference.markdown import Page, either, link, prose

INTRODUCTION = """
    This page lists every command of `oarlock` with its flags. `oarlock COMMAND --help` prints the
    same text. [Commands](../commands.md) shows how to use them, and [Concepts](../concepts.md)
    explains the words.
"""


def page(registry: Registry) -> Page:
    result = Page("Command reference", INTRODUCTION)
    added = [registry.commands[name] for name in sorted(registry.commands)]
    found = dict(_named("oarlock", [*filter(None, map(_built_in, _MODULES)), *added]))
    summaries = [(link(f"`{name}`"), _summary(command)) for name, command in found.items()]
    result.table(("Command", "What it does"), summaries)
    result.heading(2, "`oarlock`")
    result.code("text", "oarlock [OPTIONS] COMMAND")
    _describe(result, "oarlock", cli)
    result.add("`--config`, `--verbose` and `--help` are also accepted after a command's name.")
    for name, command in found.items():
        result.heading(1 + name.count(" "), f"`{name}`")
        result.code("text", _usage(name, command))
        _describe(result, name, command)
    return result


def _named(parent: str, commands: Iterable[click.Command]) -> Iterator[tuple[str, click.Command]]:
    for command in commands:
        if not command.hidden:
            yield (name := f"{parent} {command.name}"), command
            if isinstance(command, click.Group):
                yield from _named(name, command.commands.values())


def _summary(command: click.Command) -> str:
    return prose(inspect.cleandoc(command.help or "").partition("\n\n")[0])


def _usage(name: str, command: click.Command) -> str:
    words = [name, "[OPTIONS]"] if _flags(command) else [name]
    for argument in command.params:
        if isinstance(argument, click.Argument):
            word = str(argument.name).upper()
            word = word if argument.required else f"[{word}]"
            words.append(argument.metavar or word + ("" if argument.nargs == 1 else "..."))
    return " ".join([*words, "COMMAND"] if isinstance(command, click.Group) else words)


def _flags(command: click.Command) -> list[click.Option]:
    return [one for one in command.params if isinstance(one, click.Option) and not one.hidden]


def _describe(result: Page, name: str, command: click.Command) -> None:
    result.described(f"`{name}`", command.help)
    _paragraphs(result, command.help)
    rows = [(_spelling(flag), _meaning(result, name, flag)) for flag in _flags(command)]
    result.table(("Flag", "Meaning"), rows)
    _paragraphs(result, command.epilog)


def _paragraphs(result: Page, text: str | None) -> None:
    """In click's help, a paragraph that begins with a backspace keeps its lines."""
    for paragraph in inspect.cleandoc(text or "").split("\n\n"):
        if paragraph.startswith("\b\nExample"):
            _, title, lines = paragraph.split("\n", 2)
            result.add(title)
            result.code("sh", textwrap.dedent(lines))
        elif paragraph.startswith("\b\n"):
            result.code("text", paragraph.removeprefix("\b\n"))
        else:
            result.add(prose(paragraph))


def _spelling(flag: click.Option) -> str:
    names = [*sorted(flag.opts, key=lambda name: name.startswith("--")), *flag.secondary_opts]
    if not (flag.is_flag or flag.count):
        names[-1] += f" {flag.metavar or _value(flag.type)}"
    return ", ".join(f"`{name}`" for name in names)


def _value(kind: object) -> str:
    if isinstance(kind, click.types.IntParamType | click.types.FloatParamType):
        return "N"
    return "PATH" if isinstance(kind, click.Path | click.File) else "TEXT"


def _meaning(result: Page, command: str, flag: click.Option) -> str:
    if command == "oarlock" and flag.opts == ["--version"]:
        return "Print the version."  # its help is click's own
    sentences = [text := result.described(f"`{command} {flag.opts[-1]}`", flag.help)]
    if isinstance(flag.type, click.Choice):
        sentences.append(f"One of {either(f'`{one}`' for one in flag.type.choices)}.")
    has_default = type(flag.default) in (str, int, float) and flag.default != ""
    if has_default and not (flag.is_flag or flag.count) and "default" not in text.lower():
        sentences.append(f"Default: `{flag.default}`.")
    if flag.multiple and "repeat" not in text.lower():
        sentences.append("Can be repeated.")
    if flag.required:
        sentences.append("Required.")
    return " ".join(sentences)
