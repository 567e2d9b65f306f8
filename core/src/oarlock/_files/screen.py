"""Turns one program's output into the lines that a terminal would be left with.

The web page's screen.js follows the same rules. Two differ from a terminal's on purpose:
text after a carriage return replaces its whole line, so that no digits of an older figure
remain; and clearing the screen erases nothing, since this is a log.
"""

import math
import re
from dataclasses import dataclass

MAX_HEIGHT = 200  # how far up the cursor can go
_MAX_COLUMN = 1000
_MAX_CHARACTERS = 1 << 20
_MAX_EDITED = 1 << 13  # a longer row is only added to, since each edit copies it
# How long a finished row is held in case the cursor comes back to it.
_BAR_SECONDS = 0.5
_REDRAW_SECONDS = 2.0

# Colours and links take no room, and stay in the text.
_STYLE = re.compile(r"(\x1b\[[0-?]*m|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_UNDONE_COLOURS = re.compile(r"(?:\x1b\[[0-?]*m){1,16}(?=\x1b\[0?m)")
_ESCAPE = r"\x1b(?:\[([0-?]*)[ -/]*([@-ln-~])|[ -/]+[0-~]|[0-Z^-~])"
_NOT_A_COLOUR = re.compile(r"\x1b(?!\[[0-9;]*m)")
# A carriage return takes with it the states of a bar that a later one replaces.
_CONTROL = re.compile(rf"\r\r*(?:[^\n\x08\x1b]*\r(?=[^\r\n\x08\x1b]))?|\x08\x08*|{_ESCAPE}")
_CUT_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,2048}\x1b?|[ -/])?\Z")


def shown_lines(text: str) -> list[str]:
    """The lines that a terminal would show for all of `text`, without their colours."""
    screen = Screen()
    return unstyled(screen.write(text, now=0) + screen.finish()).split("\n")[:-1]


def unstyled(text: str) -> str:
    return _STYLE.sub("", text) if "\x1b" in text else text


def split_at(text: str, column: int) -> tuple[str, str]:
    """The first `column` characters with the styles that follow them, and the rest."""
    offset = 0
    for number, part in enumerate(_STYLE.split(text)):
        if number % 2 == 0:
            if column < len(part):
                return text[: offset + column], text[offset + column :]
            column -= len(part)
        offset += len(part)
    return text, ""


@dataclass(slots=True)
class _Row:
    text: str = ""
    width: int = 0
    due: float = 0.0
    is_bar: bool = False  # written after a carriage return
    revisited: bool = False
    released: bool = False  # stands in for a line that is gone, until something is written on it

    def put(self, start: int, text: str, width: int) -> None:
        if start >= self.width or len(self.text) > _MAX_EDITED:
            self.text += " " * min(start - self.width, _MAX_COLUMN) + text
        else:
            head, rest = split_at(self.text, start)
            covered, tail = split_at(rest, width)
            styles = "".join(_STYLE.findall(covered)) if tail else ""
            self.text = _UNDONE_COLOURS.sub("", head + text + styles + tail)
        self.width = max(self.width, start + width)

    def cut(self, column: int) -> None:
        if not column:
            self.text, self.width = "", 0
        elif column < self.width and len(self.text) <= _MAX_EDITED:
            head, rest = split_at(self.text, column)
            self.text, self.width = head + "".join(_STYLE.findall(rest)[-1:]), column

    @property
    def blank(self) -> bool:
        return not unstyled(self.text).strip(" ")


class Screen:
    """Holds the rows that may still change, and releases the others as newline-ended text.

    Ordinary lines are released at once. Near a progress bar they are held until the cursor has
    stayed away for a moment. A row that changes after its release is released again.
    """

    def __init__(self) -> None:
        self._rows = [_Row()]
        self._y = self._x = 0
        self._saved = (self._rows[0], 0)
        self._returned = self._hidden = self._any_released = False
        self._idle = True  # nothing is held or expected, so whole lines can pass straight through
        self._moved_up_at = self._now = -math.inf
        self._cut_escape = self._styles = ""
        self._out: list[str] = []

    def write(self, text: str, now: float) -> str:
        """`text` may end anywhere. `now` is in seconds, on any clock."""
        self._now = now
        text, self._cut_escape = self._cut_escape + text, ""
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if "\r" in text or "\b" in text or ("\x1b" in text and _NOT_A_COLOUR.search(text)):
            if cut := _CUT_ESCAPE.search(text, max(0, len(text) - 2100)):
                text, self._cut_escape = text[: cut.start()], cut[0]
            start = 0
            for control in _CONTROL.finditer(text):
                if control.start() > start:
                    self._print_lines(text[start : control.start()], hold=True)
                self._obey(control)
                start = control.end()
            text = text[start:]
        elif self._idle and text[-1:] == "\n":
            self._any_released = True
            return text
        self._print_lines(text, hold=self._redrawing)
        if sum([len(row.text) for row in self._rows]) > _MAX_CHARACTERS:
            self._release(self._y)
            if sum([len(row.text) for row in self._rows]) > _MAX_CHARACTERS:
                self._out.append(self.finish())
        out = self.release_due(now)
        self._idle = len(self._rows) == 1 and self._on_fresh_row and not self._redrawing
        return out

    @property
    def held(self) -> list[str]:
        """The rows as they are now."""
        return self._texts(self._rows[: self._height()])

    @property
    def due(self) -> float | None:
        """When `release_due` will next have something, if no more is written."""
        return min(row.due for row in self._rows[: self._y]) if self._y else None

    def release_due(self, now: float) -> str:
        for y in reversed(range(self._y)):
            if self._rows[y].due <= now:
                self._release(y + 1)
                break
        out = "".join(self._out)
        self._out.clear()
        return out

    def finish(self) -> str:
        """Release everything, also a line that never got its newline."""
        self._leave_row()
        self._release(self._height())
        self._rows, self._y, self._x = [_Row()], 0, 0
        return self.release_due(math.inf)

    @property
    def _redrawing(self) -> bool:
        return self._hidden or self._now < self._moved_up_at + _REDRAW_SECONDS

    @property
    def _on_fresh_row(self) -> bool:
        begun = self._rows[-1].text or self._x or self._styles or self._returned
        return self._y == len(self._rows) - 1 and not begun

    def _height(self) -> int:
        height = len(self._rows)
        while height > self._y and self._rows[height - 1].blank:
            height -= 1
        return height

    @staticmethod
    def _texts(rows: list[_Row]) -> list[str]:
        kept = (row for row in rows if row.width or not row.released)
        return [row.text.rstrip(" ") if row.revisited else row.text for row in kept]

    def _release(self, count: int) -> None:
        self._out += [f"{text}\n" for text in self._texts(self._rows[:count])]
        del self._rows[:count]
        self._y -= count
        self._any_released |= count > 0

    def _print_lines(self, text: str, *, hold: bool) -> None:
        """With `hold`, the cursor may yet come back to these lines."""
        start = 0
        # Most output is lines that nothing comes back to, and those are passed on in one piece.
        bulk_end = len(text)
        for _ in range(MAX_HEIGHT + 1 if hold else 1):
            if (bulk_end := text.rfind("\n", 0, bulk_end)) < 0:
                break
        while (end := text.find("\n", start)) >= 0:
            if start < end <= bulk_end and self._on_fresh_row:
                self._release(self._y)
                self._out.append(text[start : bulk_end + 1])
                self._any_released, start = True, bulk_end + 1
            else:
                self._print(text[start:end])
                self._end_line()
                start = end + 1
        self._print(text[start:])

    def _print(self, text: str) -> None:
        if not text:
            return
        row, width = self._rows[self._y], len(unstyled(text))
        if not width and (self._returned or self._x != row.width):
            self._styles = self._styles + text if len(self._styles) < _MAX_EDITED else text
            return
        if self._returned:
            row.cut(0)
            row.is_bar = True
        elif width and self._y and not (row.is_bar or self._redrawing):
            self._rows[self._y - 1].due = self._now  # this is no inner bar, so that one has ended
        row.put(self._x, self._styles + text, width)
        self._x, self._returned, self._styles = self._x + width, False, ""

    def _leave_row(self) -> None:
        if self._styles:
            self._rows[self._y].text += self._styles
            self._styles = ""

    def _end_line(self) -> None:
        self._leave_row()
        row = self._rows[self._y]
        if self._redrawing:
            row.due = self._now + _REDRAW_SECONDS
        elif row.is_bar:  # tqdm goes down like this to draw an inner bar
            row.due = self._now + _BAR_SECONDS
        else:
            row.due = self._rows[self._y - 1].due if self._y and not row.width else self._now
        self._y, self._x, self._returned = self._y + 1, 0, False
        if self._y == len(self._rows):
            self._rows.append(_Row())
            if self._y > MAX_HEIGHT:
                self._release(1)

    def _move_down(self, rows: int) -> None:
        self._leave_row()
        y = max(self._y + rows, len(self._rows) - 1 - MAX_HEIGHT)
        if y < 0 and self._any_released:
            self._rows[:0] = [_Row(released=True) for _ in range(-y)]
            self._y -= y
        y = min(max(y, 0), len(self._rows) - 1)
        if rows < 0:
            self._moved_up_at = self._now
        for row in self._rows[min(y, self._y) :]:
            row.due, row.revisited = self._now + _REDRAW_SECONDS, True
        self._y, self._returned = y, False

    def _move_to_column(self, column: int) -> None:
        self._x = min(max(column, 0), max(_MAX_COLUMN, self._rows[self._y].width))
        self._returned = False

    def _erase(self, mode: int) -> None:
        row = self._rows[self._y]
        if mode == 1 and self._x + 1 < row.width:
            width = min(self._x + 1, _MAX_COLUMN)
            row.put(0, " " * width, width)
        else:
            row.cut(0 if mode else self._x)

    def _obey(self, control: re.Match[str]) -> None:
        token, (argument, command) = control[0], control.groups("")
        number = int(argument[:9]) if argument.isdigit() else 0
        if token[0] == "\r":
            self._x, self._returned = 0, True
        elif token[0] == "\b":
            self._move_to_column(self._x - len(token))
        elif command in ("A", "B", "E", "F"):
            self._move_down((number or 1) * (-1 if command in "AF" else 1))
            if command in "EF":
                self._move_to_column(0)
        elif command == "K":
            self._erase(number)
        elif command in ("C", "D"):
            self._move_to_column(self._x + (number or 1) * (1 if command == "C" else -1))
        elif command == "G":
            self._move_to_column(number - 1)
        elif command == "J" and not number:
            self._erase(0)
            for row in self._rows[self._y + 1 :]:
                row.cut(0)
        elif command in ("H", "f") and self._rows[self._y].width:
            self._end_line()
        elif argument == "?25" and command in ("h", "l"):
            self._hidden = command == "l"
        elif token in ("\x1b7", "\x1b[s"):
            self._saved = (self._rows[self._y], self._x)
            self._moved_up_at = self._now  # it means to come back
        elif token in ("\x1b8", "\x1b[u"):
            saved, column = self._saved
            for y in (y for y, row in enumerate(self._rows) if row is saved):
                self._move_down(y - self._y)
                self._move_to_column(column)
