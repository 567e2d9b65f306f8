"""$OARLOCK_TEMP_DIR is each replica's own, and never outlives it."""

import os

import psutil
import pytest

from scratch import eventually

FILL = 'mkdir -p "$OARLOCK_TEMP_DIR/a" && echo "$OARLOCK_TEMP_DIR $PPID" && exec sleep 600'


@pytest.mark.parametrize("ending", ["stop", "kill", "lost supervisor"])
def test_it_is_removed_however_the_replica_ends(oarlock, ending):
    job = oarlock.client.submit({"roles": {"worker": {"command": FILL, "replicas": 2}}}).id
    eventually(lambda: oarlock.log(job).count("\n") == 2)
    supervisors = dict(line.split() for line in oarlock.log(job).splitlines())
    assert [os.path.isdir(path) and len(path) < 32 for path in supervisors] == [True, True]
    if ending == "lost supervisor":
        psutil.Process(int(min(supervisors.values()))).kill()
    else:
        oarlock.client.stop(job, force=ending == "kill")
    eventually(lambda: not any(map(os.path.exists, supervisors)))
