"""Reading the files that a job wrote, wherever it runs."""

import itertools
import posixpath
from collections.abc import Iterator

from oarlock._client.connection import Connection
from oarlock._model.errors import InputError, NotFoundError, quote


def read_files(connection: Connection, job: str, path: str) -> Iterator[bytes]:
    host = connection.tended_host()
    record = host.store.find(job)
    runtime = host.plugins.bound_runtime(record.runtime, record.binding)
    attempt, given, path = host.attempt(record), path, posixpath.normpath(path)
    for folder in filter(None, (attempt.output_dir, host.output_location(record))):
        if f"{path}/".startswith(f"{folder}/"):
            path = posixpath.relpath(path, folder)
    if path.partition("/")[0] == ".." or "\0" in path:
        raise InputError(f"{quote(given)} leads out of the output folder")
    for_another = connection.user is not None
    if path.startswith("/") and for_another and "isolation" not in runtime.capabilities:
        raise InputError(
            f"{quote(given)} is outside the output folder, which is all a server reads"
        )
    if not (record.attempt or record.output_of):
        raise NotFoundError(f"{record.id} has no files: it is {record.status}, and never started")
    try:
        chunks = iter(runtime.read_files(attempt, path))
        return itertools.chain([next(chunks, b"")], chunks)  # so that this call refuses bad input
    except NotFoundError as error:
        left = attempt.work_folder / "code" / path
        own = not (for_another or attempt.account or path.startswith("/") or path == ".")
        hint = f"; its snapshot has {left}, which --output would have kept"
        raise NotFoundError(f"{record.id}: {error}{hint * (own and left.exists())}") from None
