"""Wraps a framework's start-up code as a `sitecustomize` module, which every Python imports."""

REPORT_FILE = "OARLOCK_REPORT_FILE"

# For any Python that a job may have, so nothing here is newer than 3.6.
_MODULE = f"""\
import os, sys


def report(text, path=os.environ.get({REPORT_FILE!r})):
    try:
        with open(path, "ab", 0) as file:
            file.write(text.replace("\\n", " ").encode("utf-8", "replace") + b"\\n")
    except Exception:
        pass


try:
    exec(compile(SOURCE, "<oarlock start-up>", "exec"), dict(report=report, __name__="_oarlock"))
except Exception:
    pass

# Step aside for the sitecustomize that this one hides.
here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
sys.path[:] = [folder for folder in sys.path if folder != here]
try:
    import sitecustomize
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, this)
"""


def as_sitecustomize(source: str) -> str:
    return f"SOURCE = {source!a}\n{_MODULE}" if source else ""
