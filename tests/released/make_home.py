"""Adds a home of the present format to this folder. Run it once for each new format.

The archives that are here were written by earlier releases, and must never be made again.
"""

import contextlib
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent.absolute()
sys.path.append(str(HERE.parent / "support"))

from oarlock._host.store.database import MIGRATIONS  # noqa: E402
from readings import read_home  # noqa: E402
from scratch import Scratch, eventually  # noqa: E402

CONFIG = """
[runtimes.local]
type = "local"
capacity = { cpu = 4, memory = "8Gi", gpu = 1 }

[runtimes.prod]
type = "kubernetes"
kubeconfig = "kubeconfig"
gang_scheduler = "none"
image = "python"

[queues.far]
runtime = "prod"
max = { gpu = 1 }
"""
KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
}


def fill(oarlock):
    def submit(name, command, role=None, **keys):
        roles = {"worker": {"command": command, **(role or {})}}
        return client.submit({"name": name, "snapshot": True, "roles": roles, **keys}).id

    client, gpu = oarlock.client, {"resources": {"gpu": 1}}
    oarlock.configure(CONFIG)
    oarlock.write(oarlock.home / "kubeconfig", json.dumps(KUBECONFIG))
    oarlock.write("code.txt", "shipped\n")
    oarlock("queue", "create", "team", "--max", "gpu=1", "--min", "gpu=1", "--weight", 2)
    save = "echo héllo $RANK; echo weights > $OARLOCK_OUTPUT_DIR/model"
    client.wait(submit("done", save, {"replicas": 2}, framework="pytorch", labels={"a": "b"}))
    client.wait(submit("failed", "echo ValueError: bad >&2; exit 3", max_restarts=1))
    hold = "cat code.txt; [ $OARLOCK_ATTEMPT -gt 1 ] || exec sleep 600"
    oarlock.until(submit("running", hold, gpu, queue="team"), "running")
    eventually(lambda: oarlock.log("running"))
    submit("queued", "echo $FROM_SHELL $OWN", gpu, queue="team", env={"OWN": "own"})
    client.stop(submit("stopped", "true", gpu, queue="team"))
    client.suspend(submit("suspended", "echo resumed", gpu, queue="team", priority="high"))
    submit("pods", "true", gpu, queue="far", options={"kubernetes": {"service_account": "s"}})
    eventually(lambda: "127.0.0.1:1" in client.status("pods").reason)
    oarlock("place", oarlock.write("job.toml", '[roles.worker]\ncommand = "true"'))
    return oarlock("token", "create", "colleague", "--queue", "team").stdout.strip()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(root):
    os.environ.clear()
    os.environ.update(PATH="/usr/bin:/bin", LOGNAME="user", FROM_SHELL="shell")
    os.environ["OARLOCK_HOME"] = str(root / "home")
    oarlock = Scratch(root)
    with contextlib.chdir(oarlock.folder):
        try:
            token = fill(oarlock)
            readings = read_home(oarlock)
        finally:
            oarlock.client.close()
            while processes := oarlock.processes():  # a power cut
                for act in ("suspend", "kill"):
                    for process in processes:
                        with contextlib.suppress(Exception):
                            getattr(process, act)()
    (root / "expected.json").write_text(json.dumps({"token": token, "readings": readings}))
    with tarfile.open(HERE / f"home-{len(MIGRATIONS)}.tar.gz", "x:gz") as archive:
        for name in ("home", "expected.json"):
            archive.add(root / name, name, filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
