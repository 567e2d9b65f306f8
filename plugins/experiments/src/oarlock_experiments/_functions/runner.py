"""Makes one call inside its job. It is shipped as bytecode, and needs only cloudpickle."""

import contextlib
import copyreg
import io
import json
import os
import pickle
import sys
import time
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle

CALLS = "calls"
SETTINGS = "settings.json"
RESULT = "result"
ERROR = "error-"


def outcome_folder(job_id: str, attempt: object) -> str:
    """In the output folder. Each attempt has its own, so none can pass for a later one."""
    return f"oarlock-call/{job_id}-{attempt}"


def main(payload: str, number: int) -> None:
    with open(os.path.join(payload, SETTINGS), "rb") as file:
        settings = json.load(file)
    paths = (*settings["front"], *sys.path, *settings["back"])
    sys.path[:] = dict.fromkeys(map(os.path.abspath, paths))
    env, rank = os.environ, int(os.environ[settings["rank"]])
    inner = outcome_folder(env["OARLOCK_JOB_ID"], env["OARLOCK_ATTEMPT"])
    folder = os.path.abspath(os.path.join(env["OARLOCK_OUTPUT_DIR"], inner))
    result, failure = os.path.join(folder, RESULT), os.path.join(folder, f"{ERROR}{rank}")
    for path in (failure, result) if rank == 0 else (failure,):
        with contextlib.suppress(FileNotFoundError):  # torchrun restarts within an attempt
            os.unlink(path)
    process = os.getpid()
    try:
        with open(os.path.join(payload, CALLS), "rb") as file:
            function = pickle.load(file)
            file.seek(settings["offsets"][number - settings["first"]])
            arguments = pickle.load(file)
        value = function(*arguments)
        if rank == 0 and os.getpid() == process:
            _save_result(result, value)
    except Exception as error:
        if os.getpid() == process:
            _save_error(failure, error, {"rank": rank, "alone": settings["processes"] == 1})
        raise


def _save_result(path: str, value: object) -> None:
    with _whole_file(path) as file:
        try:
            _Pickler(file).dump(value)
        except OSError:
            raise
        except Exception as error:
            raise pickle.PicklingError(
                f"the function's result cannot be pickled: {error}"
            ) from error


def _save_error(path: str, error: Exception, who: dict[str, Any]) -> None:
    """A line of JSON, which can be read even if the pickle after it cannot."""
    import traceback

    frames = error.__traceback__ and error.__traceback__.tb_next
    described = traceback.TracebackException(type(error), error, frames, compact=True)
    about = {
        **who,
        "time": time.time(),
        "type": type(error).__name__,
        "message": str(described),
        "traceback": "".join(described.format()),
    }
    try:
        pickled = _dumps(error)
    except Exception as problem:
        pickled, about["problem"] = b"", f"cannot be pickled: {problem}"
    with _whole_file(path) as file:
        file.writelines([json.dumps(about).encode(), b"\n", pickled])


def _dumps(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


@contextlib.contextmanager
def _whole_file(path: str) -> Iterator[IO[bytes]]:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}")
    try:
        with open(partial, "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException) and _needs_no_init(value):
            return vars(copyreg)["__newobj__"], (type(value), *value.args), vars(value)
        return super().reducer_override(value)


def _needs_no_init(error: BaseException) -> bool:
    """Pickle calls the class with `args`, which many classes refuse or turn into another text."""
    kind = type(error)
    own = kind.__reduce__, kind.__reduce_ex__
    if own != (BaseException.__reduce__, object.__reduce_ex__) or kind in copyreg.dispatch_table:
        return False
    try:
        return kind(*error.args).args != error.args
    except Exception:
        return True
