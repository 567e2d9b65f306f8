"""Plans an attempt's files before it starts, and settles its outputs once it has ended."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from oarlock import Dependency, Job, OarlockError, UnavailableError
from oarlock_kubernetes import _merging as merging
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _records as records
from oarlock_kubernetes._exec import NOT_PERMITTED
from oarlock_kubernetes._output_pods import Plan

_FETCH_SECONDS = 2.0
_MAX_NAMED = 3


class Planner:
    """`can_exec` asks the cluster. `cluster` is the runtime's `cluster_id`."""

    def __init__(self, can_exec: Callable[[], bool], cluster: str) -> None:
        self._can_exec = can_exec
        self._cluster = cluster
        self._fetches: dict[str, Future[Path]] = {}

    def settle(self, job: Job, claim: str | None) -> Plan:
        """The same for every call, as some of the attempt's pods may exist."""
        if plan := records.plan(job):
            return plan
        if not (job.output_dir or job.dependencies):  # as an earlier release stored it
            return Plan()
        can_exec, mounted = self._can_exec(), input_claim(job, self._cluster)
        folder = self._fetch(job, job.dependencies[0]) if job.dependencies and not mounted else None
        plan = Plan(
            can_exec=can_exec,
            restore=bool(job.output_dir) and not claim and _has_files(job.output_folder),
            input_folder=str(folder) if folder and _has_files(folder) else None,
            input_claim=mounted,
            notice=_notice(job),
        )
        needs = {
            "its outputs cannot come home": job.spec.outputs and not claim,
            "its output folder cannot be restored": plan.restore,
            "its input cannot be sent": plan.input_folder,
        }
        for what in () if can_exec else filter(needs.get, needs):
            raise OarlockError(f"{what}, as {NOT_PERMITTED}, or set an output_claim")
        if plan.restore:
            restored = [name for name, _ in merging.walk(job.output_folder)]
            records.write(records.attempt_folder(job) / "restored", restored)
        self.record_claim(job, claim)
        records.save_plan(job, plan)
        return plan

    def record_claim(self, job: Job, claim: str | None) -> None:
        """For the jobs that come after it, and for reading a whole sweep through one pod."""
        if claim and job.output_dir:
            where = {"cluster": self._cluster, "claim": claim, "folder": job.output_of or job.id}
            point = {"sweep": job.point.sweep, "index": job.point.index} if job.point else {}
            records.write(job.folder / "claim", where | point)

    def forget(self, job: Job) -> None:
        self._fetches.pop(names.attempt_name(job), None)

    def _fetch(self, job: Job, dependency: Dependency) -> Path:
        """In the background, as it may be a long copy from another machine."""

        def fetch() -> None:
            try:
                future.set_result(dependency.fetch())
            except Exception as error:
                future.set_exception(error)

        key = names.attempt_name(job)
        if (known := self._fetches.get(key)) is None:
            future = self._fetches[key] = Future()
            threading.Thread(target=fetch, daemon=True).start()
        if not wait([self._fetches[key]], 0 if known else _FETCH_SECONDS).done:
            raise UnavailableError(f"fetching its input, the output of {dependency.id}")
        return self._fetches.pop(key).result()


def input_claim(job: Job, cluster: str) -> tuple[str, str] | None:
    """Offline: the claim and folder that hold its input, if its pods can mount them."""
    for dependency in job.dependencies[:1]:
        for earlier, _ in () if dependency.is_sweep else dependency.jobs():
            if (found := records.read(earlier.folder / "claim")) and found["cluster"] == cluster:
                return found["claim"], found["folder"]
    return None


def _has_files(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _loss_record(job: Job) -> Path:
    return job.output_folder.with_name("outputs-lost")


def _notice(job: Job) -> str:
    return str(records.read(_loss_record(job)) or "")


class Keeper:
    """Once no replica is live. Each step can be repeated."""

    def __init__(self, job: Job, claim: str | None, in_snapshot: Callable[[str], bool]) -> None:
        self._job, self._claim, self._in_snapshot = job, claim, in_snapshot
        self._roles = {f"{role}-{index}": role for role, index in job.members()}
        self._ran = [n for n in self._roles if (job.replica_folder(n) / "started").exists()]
        self._notes = {name: records.notes(job, name) for name in self._ran}

    def keep(self) -> list[str]:
        """Returns warnings. Raises `OarlockError` if files are known to be lost."""
        job, plan = self._job, records.plan(self._job)
        can_exec = plan is None or plan.can_exec
        unseen = self._unseen() if can_exec and not self._claim else []
        if not ((self._ran or unseen) and job.output_dir):
            return []
        losses = {name: loss for name in self._ran if (loss := self._loss(name, can_exec))}
        losses |= dict.fromkeys(unseen, ("its pod went before it was seen to start", False))
        merged = {} if self._claim else self._merge(whole=not losses or len(self._roles) == 1)
        clashes = self._noted("clash") if self._claim else merged.get("clashes")
        warnings = [*self._strays(), *([] if losses else self._missing())]
        if clashes and len(self._roles) > 1:
            whose = "the first replica's are kept"
            warnings.append(f"outputs: replicas wrote different {_some(clashes)}; {whose}")
        if not losses:
            _loss_record(job).unlink(missing_ok=True)
            return warnings
        certain = [name for name, (_, sure) in losses.items() if sure]
        first = (certain or [*losses])[0]
        others = f" (and {len(losses) - 1} more)" if len(losses) > 1 else ""
        why = f"{first}{others}: {losses[first][0]}"
        if merged.get("aside") and _has_files(aside := records.set_aside(job)):
            why += f"; the earlier files stay, and the other replicas' changes are in {aside}"
        lost = f"the outputs of attempt {job.attempt} of {job.id} could not be saved ({why})"
        records.write(_loss_record(job), f"{lost}, so it starts {self._start(merged)}")
        # Without pods/exec, jobs ran before they had an output folder, and must still succeed.
        if certain and (can_exec or self._claim):
            raise OarlockError(why + self._rescue(losses))
        return [*warnings, f"any outputs that it wrote are lost: {why}{self._rescue(losses)}"]

    def _unseen(self) -> list[str]:
        """Replicas that may have run, and gone, while no controller looked."""
        job = self._job
        unseen = records.created(job) - {*self._ran} if job.launched else set()
        return [n for n in self._roles if n in unseen and not records.never_ran(job, n).exists()]

    def _start(self, merged: dict[str, Any]) -> str:
        """What the next attempt has, after a loss."""
        if self._claim:
            return "from what is on the claim"
        if not _has_files(self._job.output_folder):
            return "over"
        if merged and not merged.get("aside"):
            return "from the part that was saved"
        return "from what was saved before that"

    def _loss(self, replica: str, can_exec: bool) -> tuple[str, bool] | None:
        """Why its outputs are not all kept, and whether it is known to have had any."""
        job, notes = self._job, self._notes[replica]
        if "failed" in notes:
            return f"cannot copy {notes['failed'][0]}", True
        state = records.read(job.replica_folder(replica) / "state") or {}
        succeeded = state.get("status") == "succeeded"
        copies = job.spec.outputs and (self._claim or not self._in_snapshot(self._roles[replica]))
        result = None if self._claim else records.collected(job, replica)
        if result and result.lost and ("files" in notes or "ended" not in notes):
            had_files = "files" in notes or records.files_seen(job, replica).exists()
            return result.lost, bool(job.spec.outputs) or (had_files and not result.denied)
        if "ended" not in notes and copies and not state.get("disrupted", not state):
            return f"it was killed before it could copy {_some(job.spec.outputs)}", succeeded
        if "ended" not in notes and copies and not result:
            return f"its pod went before {_some(job.spec.outputs)} was seen copied", False
        if self._claim or result or ("ended" in notes and "files" not in notes):
            return None
        if not can_exec:
            return (f"{NOT_PERMITTED}, or set an output_claim", True) if "files" in notes else None
        known = "files" in notes or (succeeded and bool(job.spec.outputs))
        return "its pod ended before they could be copied", known

    def _rescue(self, replicas: Iterable[str]) -> str:
        job, held = self._job, {}
        for replica in replicas:
            if (result := records.collected(job, replica)) and result.held_until:
                role, _, index = replica.rpartition("-")
                held[names.pod_name(job, role, int(index))] = result.held_until
        if not held:
            return ""
        until = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(held.values())))
        return (
            f". Until {until}, `oarlock cp {job.id}: DEST` still fetches them; "
            f"then free the node with `kubectl delete pod {' '.join(held)}`"
        )

    def _merge(self, *, whole: bool) -> dict[str, Any]:
        """Move what was collected to the output folder. Returns `clashes` and `aside`, if any was.

        Part of a gang's files may be part of a checkpoint, which must not spoil an earlier one.
        """
        job, home = self._job, self._job.output_folder
        record = records.attempt_folder(job) / "merge"
        if (decided := records.read(record)) is None:
            if not (layers := [one for name in self._roles for one in staged_layers(job, name)]):
                return {}
            merge = merging.choose(layers, home)
            sources = {n: str(path) for n, path in merge.sources.items() if n in merge.changed}
            aside = not whole and _has_files(home)
            gone = self._deleted(layers, merge) if whole else []
            decided = {"sources": sources, "deleted": gone, "clashes": merge.clashes}
            decided["aside"] = aside
            records.write(record, decided)
        try:
            for name in decided.get("deleted", ()):
                if path := merging.inside(home, name):
                    if path.is_symlink() or not path.is_dir():
                        path.unlink()
                    elif not any(path.iterdir()):
                        path.rmdir()
            target = records.set_aside(job) if decided.get("aside") else home
            merging.move({n: Path(path) for n, path in decided.get("sources", {}).items()}, target)
        except OSError as error:
            where = records.staged(job, "*")
            raise OarlockError(f"{error.strerror or error}; the rest are in {where}") from None
        records.write(record, done := {key: decided.get(key) for key in ("clashes", "aside")})
        for replica in self._roles:
            shutil.rmtree(records.staged(job, replica), ignore_errors=True)
        return done

    def _deleted(self, layers: Sequence[merging.Layer], merge: merging.Merge) -> list[str]:
        """What was restored, and a replica has removed. Or old checkpoints would pile up."""
        restored = records.read(records.attempt_folder(self._job) / "restored") or []
        gone: set[str] = set()
        for layer in layers if restored else ():
            has = {name for name, _ in merging.walk(layer.source, layer.name)}
            # A job that only cleared its named output must not clear the host's copy too.
            if layer.name == "." or has & merge.changed:
                gone |= {n for n in restored if Path(n).is_relative_to(layer.name)} - has
        return sorted(gone - merge.changed, reverse=True)

    def _noted(self, word: str) -> list[str]:
        return [*dict.fromkeys(x for notes in self._notes.values() for x in notes.get(word, ()))]

    def _strays(self) -> list[str]:
        job, warnings = self._job, []
        if strays := self._noted("stray"):
            fix = f"keep such files with --output {strays[0].partition('/')[0]}"
            warnings.append(f"the job wrote {_some(strays)} in a pod that is gone; {fix}")
        results = (records.collected(job, name) for name in self._ran)
        if any(result and result.early for result in results) and _has_files(job.output_folder):
            why = "as its command has no shell around it"
            warnings.append(f"outputs: they were copied just before it was stopped, {why}")
        return warnings

    def _missing(self) -> list[str]:
        job = self._job
        states = [records.read(job.replica_folder(name) / "state") or {} for name in self._ran]
        if any(state.get("status") == "failed" for state in states):
            return []
        missing = []
        for number, name in enumerate(job.spec.outputs):
            said = (" ".join(notes.get("missing", ())).split() for notes in self._notes.values())
            if self._claim:
                missing += [name] if all(str(number) in numbers for numbers in said) else []
            elif not os.path.lexists(job.output_folder / name):
                missing.append(name)
        return [f"outputs: the job did not write {name}" for name in missing]


def staged_layers(job: Job, replica: str) -> list[merging.Layer]:
    """What has been collected from a replica. A named output outranks its restored copy."""
    folder = records.staged(job, replica)
    places = [
        *((str(number), name) for number, name in enumerate(job.spec.outputs)),
        ("output", "."),
    ]
    layers = (merging.Layer(replica, name, folder / key) for key, name in places)
    return [layer for layer in layers if layer.source.exists()]


def _some(paths: Sequence[str]) -> str:
    shown = ("".join(c if c.isprintable() else "?" for c in path) for path in paths[:_MAX_NAMED])
    return ", ".join(shown) + (" and more" if len(paths) > _MAX_NAMED else "")
