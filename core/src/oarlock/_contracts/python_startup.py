"""Wraps a framework's start-up code as a `sitecustomize` module, which every Python imports."""

REPORT_FILE = "OARLOCK_REPORT_FILE"
STARTUP_DIR = "OARLOCK_STARTUP_DIR"

# For any Python that a job may have, so nothing here is newer than 3.6.
_HEAD = f"""\
import os as _os, sys as _sys


def report(text, path=_os.environ.get({REPORT_FILE!r})):
    try:
        with open(path, "ab", 0) as file:
            file.write(text.replace("\\n", " ").encode("utf-8", "surrogateescape") + b"\\n")
    except Exception:
        pass


def _run_the_hidden_sitecustomize():
    this = _sys.modules.pop(__name__)
    _sys.path[:] = [folder for folder in _sys.path if folder != _os.path.dirname(__file__)]
    try:
        __import__(__name__)
    except Exception as error:
        if not (isinstance(error, ImportError) and getattr(error, "name", __name__) == __name__):
            _sys.stderr.write("Error in sitecustomize: %r\\n" % error)
    _sys.modules.setdefault(__name__, this)


_run_the_hidden_sitecustomize()
"""


def as_sitecustomize(*sources: str) -> str:
    return "".join([_HEAD, *sources]) if any(sources) else ""
