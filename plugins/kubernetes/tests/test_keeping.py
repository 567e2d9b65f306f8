"""The pods' own shell, and the host's side of it, on folders that stand for a pod's volumes."""

import os
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from oarlock import Job, JobSpec, OarlockError, Pod, UnavailableError, pack_files, unpack_files
from oarlock_kubernetes import (
    KubernetesRuntime,
    _copying,
    _names,
    _outputs,
    _reading,
    _records,
    _transfers,
)
from oarlock_kubernetes._api import ApiError
from oarlock_kubernetes._manifests import Manifests
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._output_pods import Plan
from oarlock_kubernetes._replicas import Replicas


def make_job(tmp_path, replicas=2, outputs=(), **keys):
    spec = JobSpec(roles={"w": {"command": "x", "replicas": replicas}}, image="i", outputs=outputs)
    keys = {"attempt": 1, "output_dir": "/oarlock/output", "launched": True} | keys
    return Job(id="j", spec=spec, sizes={"w": replicas}, folder=tmp_path / "j", **keys)


def put(folder, texts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


class Shell:
    """Runs the script of a pod's container. The replicas share the folder `output`."""

    def __init__(self, top):
        self.top, self.output, self.tools = top, top / "output", top / "bin"
        for folder in (self.output, self.tools):
            folder.mkdir()

    def tool(self, name, script):
        """Put a script, in which `real` is the program, in front of it."""
        real = f'real() {{ {shutil.which(name)} "$@"; }}'
        (self.tools / name).write_text(f"#!/bin/sh\n{real}\n{script}\n")
        (self.tools / name).chmod(0o755)

    def start(self, job, command, index=0, *, claim=None, plan=None, init=False):
        own = self.top / f"pod-{index}"
        for name in ("state", "code", "kept"):
            (own / name).mkdir(parents=True, exist_ok=True)
        manifests = Manifests(KubernetesOptions(output_claim=claim), "home", None, job, None, plan)
        spec = manifests.pod(Pod(role="w", index=index, command=("x",), env={}), 1)["spec"]
        script = spec["initContainers" if init else "containers"][0]["command"][2]
        script = script.replace("$$", "$").replace("/oarlock/output", "@output")
        script = script.replace("/oarlock/", f"{own}/").replace("@output", str(self.output))
        script = script.replace("/dev/termination-log", f"{own}/notes")
        env = {"PATH": f"{self.tools}:{os.environ['PATH']}", "TOP": str(self.top)}
        env |= {"OARLOCK_ROLE": "w", "OARLOCK_INDEX": str(index)}
        arguments = ["0"] if init else ["sh", "-ec", command]
        return subprocess.Popen(["sh", "-c", script, "-", *arguments], cwd=own / "code", env=env)

    def run(self, *arguments, **keys):
        assert self.start(*arguments, **keys).wait(60) == 0

    def notes(self):
        lines = (x for path in self.top.glob("pod-*/notes") for x in path.read_text().split("\n"))
        return {line.partition(" ")[2] for line in lines} - {"", "files", "ended"}


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def meet(name):
    """Waits, for at most a minute, until both replicas have come this far."""
    return f"""touch $TOP/{name}$OARLOCK_INDEX; for _ in $(seq 3000); do
        [ -e $TOP/{name}0 ] && [ -e $TOP/{name}1 ] && break; sleep 0.02; done"""


def test_an_output_inside_another_loses_neither(shell, tmp_path):
    job = make_job(tmp_path, 1, ["out/never", "out/metrics", "out"])
    shell.run(job, "mkdir out; echo 1 >out/metrics; echo 2 >out/model")
    assert files(tmp_path / "pod-0/kept") == {"out/metrics": "1", "out/model": "2"}
    assert shell.notes() == {"missing 0"}


@pytest.mark.parametrize("attempt", [1, 2])
def test_replicas_that_copy_at_once_keep_the_first_ones_file_and_say_so(shell, tmp_path, attempt):
    job = make_job(tmp_path, 2, ["out"], attempt=attempt)
    put(shell.output, {"out/model": "earlier"} if attempt > 1 else {})
    late = "[ $OARLOCK_INDEX = 0 ] || sleep 0.2"
    shell.tool("cp", f'real "$@" || exit; case $3 in */.oarlock-*) {meet("cp")}; {late} ;; esac')
    command = "mkdir -p out; echo $OARLOCK_INDEX >out/model"
    pods = [shell.start(job, command, index, claim="c") for index in range(2)]
    assert [pod.wait(90) for pod in pods] == [0, 0]
    assert [path.name for path in (shell.output / "out").iterdir()] == ["model"]
    assert (files(shell.output), shell.notes()) == ({"out/model": "0"}, {"clash out/model"})


def test_a_replica_that_starts_late_does_not_replace_the_first_ones_file(shell, tmp_path):
    job = make_job(tmp_path, 2, ["model"])
    for index in range(2):
        shell.run(job, "echo $OARLOCK_INDEX >model", index, claim="c")
    assert (files(shell.output), shell.notes()) == ({"model": "0"}, {"clash model"})


def test_on_a_claim_only_changes_are_copied_whatever_their_times(shell, tmp_path):
    job = make_job(tmp_path, 2, ["out"], attempt=2)
    put(shell.output / "out", {"0": "old", "1": "old", "last/m": "b", "prev/m": "a"})
    command = f"""cd out; echo new >$OARLOCK_INDEX; touch -t 200101010000 $OARLOCK_INDEX
        {meet("up")}
        if [ $OARLOCK_INDEX = 0 ]; then rm -r prev; mv last prev; ln -s prev link
        else until [ -e $TOP/go ]; do sleep 0.02; done; ln -s prev link; fi"""
    first, second = (shell.start(job, command, index, claim="c") for index in range(2))
    first.wait(90)
    (tmp_path / "go").touch()
    assert (second.wait(60), first.returncode, shell.notes()) == (0, 0, set())
    assert files(shell.output / "out") == {"0": "new", "1": "new", "last/m": "b", "prev/m": "b"}


@pytest.mark.parametrize("times", [True, False])
def test_a_claim_may_refuse_owners_and_times(shell, tmp_path, times):
    shell.tool("cp", 'real "$@" || exit; case $1 in -*p*) echo "cp: no chown" >&2; exit 1 ;; esac')
    if not times:
        shell.tool("touch", '[ "$1" != -r ] && real "$@"')
    command = "echo 1 >model; chmod 775 model; touch -d @1000 model"
    shell.run(make_job(tmp_path, 1, ["model"]), command, claim="c")
    kept = (shell.output / "model").stat()
    assert (files(shell.output), shell.notes()) == ({"model": "1"}, set())
    assert (kept.st_mode & 0o777, kept.st_mtime == 1000) == (0o775, times)


def test_outputs_behind_a_link_out_of_the_snapshot_are_there_for_the_sidecar(shell, tmp_path):
    outputs = ["out/a", "out", "runs/x/b", "runs/c", "file", "near"]
    job = make_job(tmp_path, 1, outputs, snapshot=Path("code.tgz"))
    scratch = {"out/a": "1", "out/z": "2", "runs/x/b": "3", "runs/c": "4", "file": "5"}
    put(tmp_path / "scratch", scratch | {"runs/unnamed": "6"})
    shell.run(job, "ln -s $TOP/scratch/* .; mkdir real; ln -s real near")
    assert files(tmp_path / "scratch") == scratch | {"runs/unnamed": "6"}
    shutil.rmtree(tmp_path / "scratch")
    assert (files(tmp_path / "pod-0/code"), shell.notes()) == (scratch, set())
    assert (tmp_path / "pod-0/code/near").is_symlink()


def test_a_snapshots_link_does_not_keep_the_next_attempt_from_starting(shell, tmp_path):
    job = make_job(tmp_path, 1, ["out", "more"], snapshot=Path("code.tgz"))
    put(shell.output, {"out/a": "1", "more": "2"})
    put(tmp_path / "pod-0", {"state/received": "", "code/train": "3"})
    (tmp_path / "pod-0/code/out").symlink_to(tmp_path / "unmounted/out")
    shell.run(job, "", plan=Plan(restore=True), init=True)
    assert files(tmp_path / "pod-0/code") == {"train": "3", "more": "2"}


def ran(job, replica, collected=None):
    put(job.replica_folder(replica), {"started": ""})
    if collected is not None:
        put(_records.staged(job, replica) / "output", collected)
        _records.save_collected(job, replica, _records.Collected())


def keep(job):
    return _outputs.Keeper(job, None, lambda _: True).keep()


def notice(job):
    later = replace(job, attempt=job.attempt + 1)
    return _outputs.Planner(lambda: True, "").settle(later, None).notice


def test_a_lost_replica_leaves_the_last_whole_checkpoint_as_it_was(tmp_path):
    job, earlier = make_job(tmp_path, attempt=2), {"ck1/0": "a", "ck1/1": "a", "latest": "1"}
    put(job.output_folder, earlier)
    _outputs.Planner(lambda: True, "").settle(job, None)
    ran(job, "w-0")
    ran(job, "w-1", new := {"ck2/1": "b", "latest": "2"})
    [warning] = keep(job)
    assert keep(job) == [warning]
    assert (files(job.output_folder), files(Path(warning.split()[-1]))) == (earlier, new)
    assert notice(job).endswith("set-aside), so it starts from what was saved before that")


def test_with_nothing_earlier_the_other_replicas_files_are_kept(tmp_path):
    job = make_job(tmp_path)
    ran(job, "w-0", {"model": "1"})
    ran(job, "w-1")
    assert keep(job) == keep(job) != []
    assert files(job.output_folder) == {"model": "1"}
    assert notice(job).endswith("so it starts from the part that was saved")


def pod_of(job, **status):
    metadata = {"name": _names.pod_name(job, "w", 0), "uid": "u", "annotations": {}}
    return {"metadata": metadata, "spec": {}, "status": status}


@pytest.mark.parametrize("fate", ["vanished", "stopped", "refused"])
def test_a_pod_that_went_unseen_is_a_loss_unless_it_is_known_not_to_have_run(tmp_path, fate):
    job = make_job(tmp_path, 1, ["out"])
    put(_records.attempt_folder(job), {"created": "w-0\n"})
    phases = {"vanished": [], "stopped": ["Pending"], "refused": ["Failed"]}[fate]
    pods = [pod_of(job, phase=phase) for phase in phases]
    api = SimpleNamespace(list=lambda *_: (pods, ""), path=lambda *_: "", request=lambda *_, **k: 0)
    api.clock_offset = 0.0
    transfers = _transfers.Transfers(api, KubernetesOptions(), print)
    options = KubernetesRuntime.options_model()
    replicas = Replicas(api, SimpleNamespace(home_id="h"), options, None, transfers, lambda: None)
    replicas.stop(job, force=False)
    lost = fate == "vanished"
    assert (len(keep(job)), notice(job).endswith("so it starts over")) == (lost, lost)


@pytest.mark.parametrize(
    ("error", "seen", "outputs", "held", "fails"),
    [
        (ApiError(403, "no exec"), False, (), False, False),
        (ApiError(403, "no exec"), False, ["out"], False, True),
        (UnavailableError("no exec"), False, (), False, False),
        (UnavailableError("no exec"), True, (), True, True),
    ],
)
def test_an_entrypoint_is_held_and_fails_only_for_files_that_it_is_known_to_have(
    tmp_path, monkeypatch, error, seen, outputs, held, fails
):
    def sh(_, script, *paths):
        if seen and script == _copying.scripts.PROBE:
            return "folder"
        raise error

    monkeypatch.setattr(_transfers.Container, "sh", sh)
    monkeypatch.setattr(_transfers, "_MAX_PAUSE", 0)
    job, changed = make_job(tmp_path, 1, outputs), threading.Semaphore(0)
    states = {_names.MAIN: {"terminated": {"exitCode": 0}}, _names.SIDECAR: {"running": {}}}
    pod = pod_of(job, containerStatuses=[{"name": n, "state": s} for n, s in states.items()])
    api = SimpleNamespace(path=lambda *_: "", request=lambda *_, **k: 0)
    options = SimpleNamespace(start_timeout=0, output_limit=1 << 20, rescue_time=3600)
    transfers = _transfers.Transfers(api, options, lambda _: changed.release())
    ran(job, "w-0")
    while not _records.collected(job, "w-0"):
        transfers.tend(job, "w-0", pod)
        assert changed.acquire(timeout=60)
    transfers.finish(job)
    assert transfers.stop(job, "w-0", pod, force=False) == held
    if fails:
        with pytest.raises(OarlockError, match="no exec"):
            keep(job)
    else:
        assert keep(job) == ["any outputs that it wrote are lost: w-0: no exec"]


@pytest.mark.parametrize("earlier", [{}, {"0": "old", "1": "old"}])
def test_a_copy_from_a_held_pod_has_the_other_replicas_files_too(tmp_path, monkeypatch, earlier):
    job, held = make_job(tmp_path), tmp_path / "held"
    put(job.output_folder, earlier)
    put(held, earlier | {"0": "new"})
    ran(job, "w-0")
    ran(job, "w-1", earlier | {"1": "new"})
    _records.save_collected(job, "w-0", _records.Collected(lost="too big", held_until=1.0))
    keep(job)
    _records.write(_records.attempt_folder(job) / "released", True)

    def inside(path):
        return os.path.relpath(path, "/oarlock/output")

    def kind(path):
        if not path.is_file():
            return "folder" if path.is_dir() else "none"
        return path.read_text()

    monkeypatch.setattr(_copying, "probe", lambda _, paths: [kind(held / inside(p)) for p in paths])
    monkeypatch.setattr(_copying, "packed", lambda _, path: pack_files(held, inside(path)))
    pod = pod_of(job, containerStatuses=[{"name": _names.SIDECAR, "state": {"running": {}}}])
    api = SimpleNamespace(path=lambda *_: "", request=lambda *_, **k: pod)
    for path, name in ((".", "all"), ("1", "one")):
        unpack_files(_reading.Reading(job, path, lambda: api, {}, None).chunks(), tmp_path / name)
    assert files(tmp_path / "all") == {"0": "new", "1": "new"}
    assert (tmp_path / "one").read_text() == "new"
