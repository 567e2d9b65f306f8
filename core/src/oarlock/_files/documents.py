"""TOML, YAML and JSON as people save them, within limits."""

import codecs
import json
import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from oarlock._files.limits import MAX_BYTES, MAX_DEPTH, too_deep
from oarlock._model.errors import InputError
from oarlock._model.text import WrittenFloat, field_path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMATS = {".toml": "TOML", ".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_TOML_KEY = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_TOML_START = rf"(?m)\A(?:[ \t]*+(?:#.*)?\n)*+[ \t]*+(?:\[|(?:{_TOML_KEY}\.?)++=)"
# tomllib takes quadratic time over a long dotted key, so one is refused before it parses.
_TOML_LONG_KEY = rf"(?m)(?:^|[{{,\[])[ \t]*+(?:{_TOML_KEY}\.[ \t]*+){{{MAX_DEPTH}}}"


@dataclass(frozen=True)
class Source:
    """The decoded text of a file. `path` is None for standard input."""

    name: str
    text: str
    path: Path | None = None

    @classmethod
    def read(cls, file: str | Path) -> Self:
        """Read a file, or standard input for `-`."""
        path = None if file == "-" else Path(file)
        name = str(path or "standard input")
        try:
            if path:
                with path.open("rb") as stream:
                    data = stream.read(MAX_BYTES + 1)
            else:
                data = sys.stdin.buffer.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", source=name) from None
        if len(data) > MAX_BYTES:
            raise InputError("is larger than the limit of 1 MiB", source=name)
        return cls(name, _decode(data, name), path)

    def documents(self, form: str | None = None) -> list[Any]:
        """The documents in the text, or the tables of an array. Empty ones are left out."""
        form = form or self._format()
        try:
            found = {"TOML": _toml, "JSON": _json, "YAML": _yaml}[form](self.text)
            for document in found:
                _check(document, ())
        except RecursionError:
            raise InputError(too_deep().message, source=self.name) from None
        except InputError as error:
            error.source = self.name
            raise
        except ValueError as error:
            message = f"is not valid {form}: {error}{self._excerpt(str(error))}"
            if "\xa0" in self.text:
                where = self.text.count("\n", 0, self.text.index("\xa0")) + 1
                message += f"\n  line {where} has a no-break space; retype it as a plain one"
            raise InputError(message, source=self.name) from None
        only = found[0] if len(found) == 1 else None
        if isinstance(only, list) and only and all(isinstance(item, dict) for item in only):
            return only
        return [document for document in found if document is not None]

    def _format(self) -> str:
        if self.path and self.path.suffix.lower() in _FORMATS:
            return _FORMATS[self.path.suffix.lower()]
        if re.match(r"\s*+(\[\s*+)?\{", self.text):
            return "JSON"
        return "TOML" if re.match(_TOML_START, self.text) else "YAML"

    def _excerpt(self, message: str) -> str:
        match = re.search(r"line (\d+)", message)
        lines = self.text.rstrip().split("\n")
        line = lines[min(int(match[1]), len(lines)) - 1 if match else -1].strip()
        line = re.sub(r"://.*", "://...", line)[:120]  # an address may be a secret
        if message.startswith("Cannot overwrite a value"):
            line += "    <- a repeated key; keep one"
        return f"\n  {line if line.isprintable() else ascii(line)}" if line else ""


def _decode(data: bytes, name: str) -> str:
    encoding = next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"line {line} is not valid {encoding.upper()}; save the file as UTF-8"
        raise InputError(message, source=name) from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def _toml(text: str) -> list[Any]:
    if text.count(".") >= MAX_DEPTH and re.search(_TOML_LONG_KEY, text):
        raise too_deep()
    return [tomllib.loads(text, parse_float=WrittenFloat) or None]


class _Repeated:
    """Stands for a repeated JSON key until its whole path is known."""


def _json(text: str) -> list[Any]:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            result[key] = _Repeated if key in result else value
        return result

    if not text.strip():
        return []
    return [json.loads(text, object_pairs_hook=table, parse_float=WrittenFloat)]


def _yaml(text: str) -> list[Any]:
    from oarlock._files.yaml_documents import load_all

    return load_all(text)


def _check(value: object, path: tuple[object, ...]) -> None:
    if value is _Repeated:
        raise InputError("is a repeated key; keep one", field=field_path(path))
    if isinstance(value, dict | list):
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            _check(child, (*path, key))
