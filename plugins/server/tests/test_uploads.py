"""Snapshots, and submitting exactly once."""

import hashlib
import os
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import oarlock as api
from archives import archive, link, member

CONFIG = """
[options.server]
max_snapshot = "100Ki"
max_unpacked = "1Mi"
max_files = 20
"""


def upload(http, data):
    digest = hashlib.sha256(data).hexdigest()
    return digest, http.put(f"/api/v1/snapshots/{digest}", content=data)


def submit(http, command="true", key=None, snapshot=None, **keys):
    entry = {"spec": {"roles": {"worker": {"command": command}}, **keys}, "snapshot": snapshot}
    headers = {"idempotency-key": key} if key else {}
    return http.post("/api/v1/jobs", json={"jobs": [entry]}, headers=headers)


REFUSED = {
    "parent": (archive(member("a/../../x")), "leads outside"),
    "absolute": (archive(member("/x")), "leads outside"),
    "through a link": (archive(link("a", ".."), member("a/x")), "behind a link"),
    "over a link": (archive(link("a", "../x"), member("./a")), "given twice"),
    "link over a folder": (archive(member("a/x"), link("a", "..")), "given twice"),
    "link in other case": (archive(link("A", ".."), member("a/x")), "only in case"),
    "link as the root": (archive(link(".", "..")), "impossible name"),
    "hard link": (archive(member("a", tarfile.LNKTYPE, "../x")), "not a plain file"),
    "device": (archive(member("a", tarfile.CHRTYPE)), "not a plain file"),
    "bomb": (archive(member("a", data=bytes(2 << 20))), "limit of 1,048,576 bytes"),
    "header bomb": (archive(member("a", pax_headers={"x": "y" * 200_000})), "too long"),
    "many": (archive(*(member(f"f{n}") for n in range(21))), "limit of 20 files"),
    "large": (random.Random(0).randbytes(101 << 10), "limit of 102,400 bytes"),
    "cut": (archive(member("a", data=random.Random(0).randbytes(9000)))[:5000], "not a gzipped"),
    "zip": (b"PK\3\4", "not a gzipped tar"),
    "empty": (b"", "not a gzipped tar"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_archive_is_refused_and_leaves_nothing(shared_server, case):
    data, words = REFUSED[case]
    digest, response = upload(shared_server.http, data)
    assert response.status_code in (400, 413)
    assert words in response.json()["error"]["message"]
    assert submit(shared_server.http, snapshot=digest).json()["error"]["field"] == "snapshot"
    assert not [*shared_server.oarlock.home.glob("server/uploads/*/*.partial")]


def test_a_job_runs_in_its_upload_which_is_its_users_alone(shared_server):
    script = member("./go", data=b"#!/bin/sh\nstat -c '%u %a' go; ls", mode=0o4755, uid=4321)
    root = member(".", tarfile.DIRTYPE, mode=0o755)
    digest, response = upload(shared_server.http, archive(root, script, link("data", "/absent")))
    assert response.status_code == 204
    job = submit(shared_server.http, "./go", snapshot=digest).json()["jobs"][0]["id"]
    shared_server.client.wait(job)
    assert shared_server.oarlock.log(job) == f"{os.getuid()} 755\ndata\ngo\n"
    other = shared_server.http_as(shared_server.create_token("bo", grants=["local"]))
    assert "has not been uploaded" in submit(other, snapshot=digest).text
    wrong = other.put(f"/api/v1/snapshots/{digest}", content=archive())
    assert wrong.json()["error"]["field"] == "digest"


def test_the_client_honours_ignore_files_and_names_what_is_too_large(oarlock, shared_server):
    (oarlock.folder / "weights.bin").write_bytes(random.Random(0).randbytes(200 << 10))
    job, client = {"roles": {"worker": {"command": "ls -A"}}}, shared_server.client
    with pytest.raises(api.InputError, match=r"limit of 100Ki.*Largest: weights\.bin"):
        client.submit(job)
    assert shared_server.oarlock.log(client.run(job, snapshot=False).id) == ""
    oarlock.write(".oarlockignore", "*.bin")
    assert shared_server.oarlock.log(client.run(job).id) == ".oarlockignore\n"


def test_old_uploads_make_room_for_new_ones(shared_server):
    http = shared_server.http_as(shared_server.create_token("cy"))
    blobs = (random.Random(n).randbytes(90 << 10) for n in range(6))
    digests = [upload(http, archive(member("a", data=blob)))[0] for blob in blobs]
    kept = [http.get(f"/api/v1/snapshots/{digest}").status_code == 204 for digest in digests]
    assert kept == [False] * 2 + [True] * 4


def test_a_key_submits_once(shared_server):
    def once(_=None, http=shared_server.http, name="once"):
        return submit(http, key="k", name=name, suspend=True)

    folders = shared_server.oarlock.home / "jobs"
    before = {*folders.glob("*")}
    with ThreadPoolExecutor(8) as pool:
        [job] = {reply.json()["jobs"][0]["id"] for reply in pool.map(once, range(8))}
    assert {*folders.glob("*")} - before == {folders / job}
    assert [info.id for info in shared_server.client.list(name="once")] == [job]
    assert once(name="other").json()["error"]["field"] == "Idempotency-Key"
    other = shared_server.http_as(shared_server.create_token("di", grants=["local"]))
    assert once(http=other).json()["jobs"][0]["id"] != job
    shared_server.client.delete(job)
    assert "has been deleted" in once().text
