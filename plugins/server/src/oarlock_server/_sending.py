"""The verbs that send jobs to a server, with their code."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from oarlock import JobBundle, JobInfo, JobSpec, Manifest, NotFoundError, RemoteClient
from oarlock_server import _wire as wire
from oarlock_server._replies import read_spec
from oarlock_server._transport import Transport

_Job: TypeAlias = JobSpec | Mapping[str, Any] | str | os.PathLike[str]
_PATHS = {"working_dir", "snapshot_files"}
# Where the job's own limit is not known. The server applies that.
_MAX_SNAPSHOT = 1 << 30


class Sending:
    """`files` reads and packs what is on this machine."""

    def __init__(self, transport: Transport, files: RemoteClient) -> None:
        self._call = transport.call
        self._files = files

    def validate(self, job: _Job, overrides: Mapping[str, Any]) -> list[JobSpec]:
        bundles = self._files.read([job], overrides)
        checks = self._checked(bundles, overrides, any_runtime=True)
        return [
            read_spec(checked.spec | {"working_dir": _spec(bundle).working_dir})
            for bundle, checked in zip(bundles, checks, strict=True)
        ]

    def dry_run(self, job: _Job, overrides: Mapping[str, Any]) -> list[Manifest]:
        checked = self._checked(self._files.read([job], overrides), overrides)
        return [manifest for one in checked for manifest in one.manifests]

    def submit(
        self,
        jobs: Sequence[_Job],
        overrides: Mapping[str, Any],
        only_one: bool | Literal["or related"],
    ) -> list[JobInfo]:
        bundles = self._files.read(jobs, overrides, only_one)
        return self._submit(bundles, overrides) if bundles else []

    def rerun(
        self, jobs: Sequence[str], resume: bool, overrides: Mapping[str, Any]
    ) -> list[JobInfo]:
        body = {"jobs": jobs, "resume": resume, "overrides": overrides}
        if overrides.get("snapshot"):  # the server never learns a job's folder, so it is this one
            spec = JobSpec.model_validate({"working_dir": os.getcwd(), "roles": {"worker": {}}})
            body |= self._upload(JobBundle(spec=spec), _MAX_SNAPSHOT)
        return self._store("/reruns", body) if jobs else []

    def _checked(
        self,
        bundles: Sequence[JobBundle],
        overrides: Mapping[str, Any],
        *,
        quiet: bool = False,
        **keys: bool,
    ) -> list[wire.CheckedJob]:
        kind, body = list[wire.CheckedJob], _body(bundles, overrides) | keys
        return [*self._call(kind, "POST", "/checks", body=body, quiet=quiet)]

    def _submit(self, bundles: Sequence[JobBundle], overrides: Mapping[str, Any]) -> list[JobInfo]:
        body = _body(bundles, overrides)
        # A file's `snapshot = false`, as in every manifest, is for the image's code on a cluster
        # and for the folder itself on a local runtime. The server's check says which this is.
        may_ship = [
            _spec(bundle).snapshot is not False or (bundle.source and "snapshot" not in overrides)
            for bundle in bundles
        ]
        if any(may_ship):
            # Asked first, so that no code is packed for a job that will be refused.
            checked = self._checked(bundles, overrides, quiet=True)
            shipped: dict[object, dict[str, Any]] = {}
            for bundle, entry, one, may in zip(
                bundles, body["jobs"], checked, may_ship, strict=True
            ):
                spec = _spec(bundle)
                key = (spec.working_dir, one.snapshot_limit, *spec.snapshot_files.items())
                if may and one.spec["snapshot"]:
                    shipped[key] = shipped.get(key) or self._upload(bundle, one.snapshot_limit)
                    entry |= shipped[key]
        return self._store("/jobs", body)

    def _store(self, path: str, body: Mapping[str, Any]) -> list[JobInfo]:
        headers = {"idempotency-key": secrets.token_hex(16)}
        return [*self._call(wire.JobPage, "POST", path, body=body, headers=headers).jobs]

    def _upload(self, bundle: JobBundle, limit: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
            archive = Path(folder, "code.tar.gz")
            commit = self._files.pack(bundle, archive, limit).git_commit
            with archive.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                self._call(None, "GET", f"/snapshots/{digest}")
            except NotFoundError:
                self._call(None, "PUT", f"/snapshots/{digest}", file=archive)
        return {"snapshot": digest, "git_commit": commit}

    def forecast(
        self,
        jobs: Iterable[_Job],
        listing: Sequence[Manifest] | None,
        strategy: str | None,
        overrides: Mapping[str, Any],
    ) -> list[Mapping[str, Any]]:
        body = _body(self._files.read(jobs, overrides), overrides)
        body |= {"listing": None if listing is None else [*listing], "strategy": strategy}
        return [*self._call(list[Any], "POST", "/forecasts", body=body)]


def _spec(bundle: JobBundle) -> JobSpec:
    assert isinstance(bundle.spec, JobSpec)
    return bundle.spec


def _body(bundles: Sequence[JobBundle], overrides: Mapping[str, Any]) -> dict[str, Any]:
    entries = []
    for bundle in bundles:
        spec = _spec(bundle)
        # Without defaults, so that an earlier server sees only the new keys that are used.
        keys = spec.model_dump(mode="json", exclude_defaults=True, exclude=_PATHS)
        source = bundle.source.encode(errors="replace").decode()
        entries.append({"spec": keys | {"snapshot": spec.snapshot is not False}, "source": source})
    return {"jobs": entries, "runtime": None if "queue" in overrides else overrides.get("runtime")}
