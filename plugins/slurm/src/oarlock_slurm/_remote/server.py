"""Answers the host's requests on standard input and output, for as long as it is connected."""

import os
import shutil
import sys
import tempfile
import threading
import traceback
from typing import Any

from . import code, entering, files, limits, outputs, reading, records, scripts, slurm, submitting


def _inspect(root: str) -> "dict[str, Any]":
    """For `oarlock doctor`."""
    try:
        os.makedirs(root, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        unwritable = ""
    except OSError as error:
        unwritable = error.strerror or str(error)
    needed = ("sbatch", "srun", "squeue", "scancel", "sinfo", "tar")
    return {
        "python": sys.version.split()[0],
        "unwritable": unwritable,
        "missing": [name for name in needed if not shutil.which(name)],
    }


def _try_script(script: str, flags: "list[str]") -> None:
    request = {"env": None, "flags": flags}
    with tempfile.NamedTemporaryFile() as file:
        file.write(os.fsencode(script))
        file.flush()
        slurm.run("sbatch", "--test-only", file.name, env=submitting.environment(request))


_METHODS: "dict[str, Any]" = {
    "home": lambda: os.path.expanduser("~"),
    "inspect": _inspect,
    "try_script": _try_script,
    "container_tools": slurm.container_tools,
    "queue": slurm.queue,
    "accounts": slurm.accounts,
    "nodes": slurm.nodes,
    "upload": code.upload,
    "submit": submitting.submit,
    "stop": submitting.stop,
    "release": submitting.release,
    "read": reading.read,
    "run_script": scripts.ask,
    "way_in": entering.way_in,
    "submit_limit": limits.submit_limit,
    "keep": outputs.keep_later,
    "written": lambda job, kept: code.written(job, kept)[:4],
    "look_up": files.look_up,
    "list_folder": files.list_folder,
    "send": files.send,
    "receive": files.receive,
}
_writing = threading.Lock()


def _send(reply: object) -> None:
    with _writing:
        sys.stdout.buffer.write(records.message(reply))
        sys.stdout.buffer.flush()


def _answer(request: "dict[str, Any]") -> None:
    try:
        reply = {"result": _METHODS[request["method"]](**request["arguments"])}
    except (slurm.RefusedError, PermissionError, NotADirectoryError) as error:
        reply = {"refused": str(error)}
    except (slurm.NoAnswerError, OSError) as error:
        reply = {"unavailable": str(error)}
    except Exception:
        reply = {"refused": traceback.format_exc()}
    _send({"id": request["id"], **reply})


def transfer() -> None:
    """Answer one request, whose data has the pipes to itself."""
    _answer(records.decode(sys.stdin.buffer.readline()))


def main() -> None:
    # A thread each, so that logs keep coming while Slurm is slow to answer.
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            threading.Thread(target=_answer, args=(records.decode(line),)).start()
