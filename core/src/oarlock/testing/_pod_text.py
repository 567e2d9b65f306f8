"""Reads a framework's pods for what works on one machine and fails on several."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import fields

from oarlock._model.pod import Pod

_NAME_CHARACTER = r"""[^\s"'`,;:|&<>()\[\]\\]"""
_PYTHON_JOIN = re.compile(r"""gettempdir\(\)\)?\s*[,/+]\s*f?["']/?""")
# The replica's shell, or mktemp, makes such a path its own.
_PER_REPLICA = re.compile(r"XXX|\$\$|\$\{?OARLOCK_(INDEX|RANK)")


def texts(pod: Pod) -> Iterator[tuple[str, str]]:
    """Each text that the replica gets, after a name for it that a plugin's author will know."""
    yield from {**pod.default_env, **pod.env}.items()
    yield from ((f"{name} from replica_files", text) for name, text in pod.files.items())
    yield "command or ready_command", " ".join(pod.command)
    yield "python_startup", pod.sitecustomize


def ready_part(pod: Pod) -> str:
    """The words of the `ready_command` that `when_ready` put before its command."""
    found = re.match(r'/bin/sh -c until "\$\{1\}".*?; done; shift (\d+);', " ".join(pod.command))
    return " ".join(pod.command[4 : 4 + int(found[1])]) if found else ""


def differences(old: Pod, new: Pod) -> str:
    """Names what differs between two versions of a pod."""
    before, after = dict(texts(old)), dict(texts(new))
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    others = (f.name for f in fields(Pod) if getattr(old, f.name) != getattr(new, f.name))
    return ", ".join(changed or others)


def temporary_paths(text: str) -> set[str]:
    """The fixed paths that `text` names inside a temporary folder."""
    folders = map(re.escape, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"))
    roots = "|".join([*folders, r"\$TMPDIR", r"\$\{TMPDIR[^}]*\}"])
    pattern = rf"""(?<![\w.}})])(?:{roots})"?/{_NAME_CHARACTER}+"""
    found = re.findall(pattern, _PYTHON_JOIN.sub(" $TMPDIR/", text))
    return {path.replace('"', "") for path in found if not _PER_REPLICA.search(path)}
