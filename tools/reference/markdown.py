"""Markdown that reads the same as a plain file, on GitHub and on the site."""

import html
import inspect
import re
from collections.abc import Iterable, Sequence


class Page:
    def __init__(self, title: str, introduction: str) -> None:
        self._blocks = [f"# {title}", inspect.cleandoc(introduction)]
        self.missing: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def add(self, block: str) -> None:
        if block:
            self._blocks.append(block)

    def heading(self, level: int, text: str) -> None:
        self.add(f"{'#' * level} {text}")

    def code(self, language: str, text: str) -> None:
        self.add(f"```{language}\n{text}\n```")

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [_row(row) for row in rows]
        if lines:
            self.add("\n".join([_row(columns), "|---" * len(columns) + "|", *lines]))

    def described(self, what: str, text: str | None) -> str:
        """The text as Markdown. If there is none, `what` is noted as missing."""
        if not (text and text.strip()):
            self.missing.append(what)
        return prose(text or "")


def prose(text: str) -> str:
    """Escape what Markdown would take for markup, except in backticks and indented code."""
    parts = re.split(r"(`[^`]*`|(?<=\n\n)(?: {4}.*(?:\n+|$))+)", inspect.cleandoc(text))
    parts[::2] = [
        re.sub(r"[*\\]|(?<!\w)_|\](?=[(\[])", r"\\\g<0>", part).replace("<", "&lt;")
        for part in parts[::2]
    ]
    return "".join(parts)


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def link(heading: str) -> str:
    """A link to a heading of the same page."""
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{heading}](#{anchor})"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_cell, cells)) + " |"


def _cell(text: str) -> str:
    # GitHub and Python-Markdown disagree about a bar inside backticks, but both read HTML.
    def without_backticks(code: re.Match[str]) -> str:
        return f"<code>{html.escape(code[1])}</code>" if "|" in code[1] else code[0]

    return re.sub(r"`([^`]*)`", without_backticks, " ".join(text.split())).replace("|", "&#124;")
