"""Reads saved `kubectl get nodes,pods -A` output, as JSON or YAML."""

import json
import re
import sys
from pathlib import Path

from oarlock import InputError, Manifest

_MAX_AMOUNT = 1 << 30
_FIX = "save the output of `kubectl get nodes,pods -A -o json`"


def _parse(data: bytes) -> object:
    text = data.decode(json.detect_encoding(data))  # PowerShell saves UTF-16
    if not re.match(r"(---\s+)?apiVersion:", text):  # as kubectl's YAML begins
        return json.loads(text)
    import yaml

    try:
        # Not the C loader, which deep nesting crashes.
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def read_listing(name: str) -> list[Manifest]:
    try:
        if name != "-" and Path(name).stat().st_size > _MAX_AMOUNT:
            raise InputError("is larger than 1 GiB", source=name)
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            document = _parse(file.read(_MAX_AMOUNT))
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=name) from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not JSON or YAML ({error}); {_FIX}", source=name) from None
    whole = document if isinstance(document, dict) else {"items": document}
    items = whole.get("items", [whole] if "kind" in whole else None)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise InputError(f"is not a list of objects; {_FIX}", source=name)
    # The API's own NodeList leaves the kind out of its items.
    kind = str(whole.get("kind", "")).removesuffix("List")
    return [{"kind": kind, **item} for item in items]
