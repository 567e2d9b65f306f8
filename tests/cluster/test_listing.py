"""Listing a job's output folder, in its pods and on its claim."""

import pytest

import oarlock as api
from scratch import eventually

WRITING = """
mkdir -p deep/er; echo 1 >deep/er/model; echo 22 >named; cd $OARLOCK_OUTPUT_DIR
mkdir many; (cd many; seq 1001 | xargs touch); ln -s /etc link; printf abc >"two
lines"; echo ready; exec sleep 600
"""


def test_named_outputs_and_a_claim_are_listed(oarlock, lab):
    lab.grant("oarlock-nodes")
    lab.claim()
    lab.configure('output_claim = "outputs"')
    job = lab.submit(WRITING, outputs=["named", "deep/er"], snapshot=True)
    eventually(lambda: "ready" in oarlock.log(job), 120)

    def check():
        def files(path):
            return oarlock.client.call("files", job=job, path=path)

        assert [(one["name"], one["kind"], one["size"]) for one in files(".")["entries"]] == [
            ("deep", "folder", 0),
            ("many", "folder", 0),
            ("link", "link", 0),
            ("named", "file", 3),
            ("two\nlines", "file", 3),
        ]
        assert [one["name"] for one in files("deep")["entries"]] == ["er"]
        assert [one["name"] for one in files("deep/er")["entries"]] == ["model"]
        assert files("many")["cut"]
        for path in ("named", "absent"):
            with pytest.raises(api.NotFoundError):
                files(path)

    check()
    oarlock.client.stop(job)
    check()
    oarlock.client.close()  # which ends the pod that read the claim
