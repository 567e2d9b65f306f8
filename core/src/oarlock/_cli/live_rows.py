"""The bottom of a terminal, where replicas' progress bars and unfinished lines are redrawn."""

import re
import shutil

from oarlock._files.screen import split_at, unstyled

# Anything but text and colours would act again at each redraw, or move the cursor.
_NOT_DRAWN = re.compile(r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|(?!\x1b\[[0-?]*m)[\x00-\x1f\x7f-\x9f]")
_MAX_CHARACTERS = 4096


class LiveRows:
    """`erase` and `draw` return what to write to the terminal.

    The cursor rests on the first row. So if something else prints, or the window is resized,
    erasing from the cursor down still takes nothing that was meant to stay.
    """

    def __init__(self) -> None:
        self._rows: dict[str, list[str]] = {}
        self._whole: set[str] = set()
        self._drawn = False

    def set(self, label: str, rows: list[str]) -> None:
        if rows:
            self._rows[label] = rows
        else:
            self._rows.pop(label, None)

    def shows_all(self, label: str) -> bool:
        """Whether the last drawing had every row under this label, in its full width."""
        return label in self._whole

    def erase(self) -> str:
        drawn, self._drawn = self._drawn, False
        return "\r\x1b[J" if drawn else ""

    def draw(self) -> str:
        if not self._rows:
            return ""
        columns, height = shutil.get_terminal_size()
        rows = [(label, row) for label, its in self._rows.items() for row in its]
        # What is not drawn is the oldest part of a long run of rows, or the later replicas.
        share = max(1, (height - 2) // len(self._rows)) if len(rows) >= height else height
        self._whole = {label for label, its in self._rows.items() if len(its) <= share}
        kept = [(label, row) for label, its in self._rows.items() for row in its[-share:]]
        limit = max(1, height - 1)
        self._whole -= {label for label, _ in kept[limit:]}
        drawn = []
        for label, row in kept[:limit]:
            text = _NOT_DRAWN.sub("", label + row[:_MAX_CHARACTERS].expandtabs())
            text, rest = split_at(text, columns - 1)
            if unstyled(rest).strip():
                self._whole.discard(label)
            drawn.append(f"{text}\x1b[0m" if "\x1b[" in row else text)
        first, *others = drawn
        below = "".join(f"\n{row}" for row in others) + f"\x1b[{len(others)}A\r" if others else ""
        self._drawn = True
        # Wrapping is off meanwhile, since wide characters would make a row take two.
        return f"\x1b[?7l{below}{first}\x1b[?7h"
