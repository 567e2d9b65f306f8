"""A private folder with a function, its calls' arguments, and the code that makes a call."""

import contextlib
import functools
import importlib.util
import io
import json
import marshal
import os
import shutil
import sys
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock import Client, JobInfo, NotFoundError, OarlockError
from oarlock_experiments._functions import pickling, runner

SCRIPT = "run.py"
_PREFIX = ".oarlock-call-"
_OWNERS = "jobs.json"
_MAX_CALLS = 5000
_SHIPPED = {
    "_oarlock_runner": runner.__name__,
    "cloudpickle/__init__": "cloudpickle",
    "cloudpickle/cloudpickle": "cloudpickle.cloudpickle",
    "cloudpickle/cloudpickle_fast": "cloudpickle.cloudpickle_fast",
}
_PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
# Any Python can run this, even 2. Bytecode and pickles wait until the version is known to match.
_SCRIPT_TEXT = f"""\
import os, sys

name = getattr(getattr(sys, "implementation", None), "name", "cpython")
here, sender = "%s %d.%d" % ((name,) + sys.version_info[:2]), {_PYTHON!r}
if here != sender:
    problem = "the job has %s, but its function is from %s" % (here, sender)
    fix = "choose the same version with Executor(python=...) or image=..."
    sys.exit(problem.replace("cpython", "Python") + "; " + fix)
payload = os.path.dirname(os.path.realpath(__file__))
library = os.path.join(payload, "library.zip")
sys.path[:] = [library] + [entry for entry in sys.path if entry != payload]
import _oarlock_runner

sys.path.remove(library)
_oarlock_runner.main(payload, int(sys.argv.pop()))
"""


class Payload:
    """Takes calls from the front of `waiting`: at least one, and more up to `limit` bytes."""

    def __init__(
        self, function: Callable[..., Any], waiting: deque[tuple[Any, ...]], limit: float
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
        self.offsets: list[int] = []
        try:
            with (self.folder / runner.CALLS).open("wb") as file:
                pickling.dump(function, file)
                start = file.tell()
                while waiting and len(self.offsets) < _MAX_CALLS and file.tell() - start < limit:
                    self.offsets.append(file.tell())
                    pickling.dump(waiting.popleft(), file)
            (self.folder / SCRIPT).write_text(_SCRIPT_TEXT)
            (self.folder / "library.zip").write_bytes(_library())
        except BaseException:
            self.remove()
            raise

    def finish(self, settings: Mapping[str, Any]) -> dict[str, str]:
        """Add the runner's settings. Returns all the files, by their names in a snapshot."""
        text = json.dumps({**settings, "offsets": self.offsets})
        (self.folder / runner.SETTINGS).write_text(text)
        files = filter(Path.is_file, self.folder.iterdir())
        return {f"{self.folder.name}/{path.name}": str(path) for path in files}

    def note_jobs(self, jobs: Sequence[JobInfo]) -> None:
        """For `remove_abandoned`."""
        with contextlib.suppress(OSError):
            noted = {"home": _home(jobs[0]), "jobs": [job.id for job in jobs]}
            (self.folder / _OWNERS).write_text(json.dumps(noted))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def remove_abandoned(client: Client, neighbour: JobInfo) -> None:
    """Remove what killed programs left for jobs that have since ended, in that job's home."""

    def ended(job_id: str) -> bool:
        with contextlib.suppress(NotFoundError):
            return client.status(job_id).status.final
        return True

    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, ValueError, OarlockError):
            if folder.lstat().st_uid == os.getuid():
                noted = json.loads((folder / _OWNERS).read_bytes())
                if noted["home"] == _home(neighbour) and all(map(ended, noted["jobs"][::-1])):
                    shutil.rmtree(folder)


def _home(job: JobInfo) -> str:
    """Only to tell one home from another."""
    return (job.output_dir or "").partition(job.id)[0] or job.id


@functools.cache
def _library() -> bytes:
    """Bytecode, since compiling these would be most of a small call's time."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, module in _SHIPPED.items():
            if spec := importlib.util.find_spec(module):
                loader: Any = spec.loader
                code = marshal.dumps(loader.get_code(module))
                archive.writestr(f"{name}.pyc", importlib.util.MAGIC_NUMBER + bytes(12) + code)
    return buffer.getvalue()
