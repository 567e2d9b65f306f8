"""Sends files to pods that start and collects them from pods that end, in the background."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from oarlock import Job, Manifest, OarlockError, UnavailableError
from oarlock_kubernetes import _copying as copying
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _output_scripts as scripts
from oarlock_kubernetes import _records as records
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import METADATA_ONLY, Api, ApiError
from oarlock_kubernetes._exec import CommandError, Container
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._output_pods import COPY_SECONDS
from oarlock_kubernetes._records import Collected

_MAX_TRANSFERS = 4
_MIN_TRIES = 5
_MAX_PAUSE = 10.0
_SIGNAL_SECONDS = 10.0
_REPORT_SECONDS = 30.0
_FINISH_SECONDS = 5.0


@dataclass
class _Task:
    """One transfer, over all its tries. `problem` is why it was given up."""

    busy: bool = False
    resting: bool = False
    done: bool = False
    problem: str = ""
    failures: list[float] = field(default_factory=list)


class Transfers:
    """`changed` is given a job's id when there is more to do for it."""

    def __init__(
        self, api: Api, options: KubernetesOptions, changed: Callable[[str], None]
    ) -> None:
        self._api = api
        self._options = options
        self._changed = changed
        self._slots = threading.Semaphore(_MAX_TRANSFERS)
        # By attempt, then by pod and purpose.
        self._tasks: dict[str, dict[tuple[str, str], _Task]] = {}
        self._signals: dict[str, dict[tuple[str, bool], tuple[float, bool]]] = {}

    def tend(self, job: Job, replica: str, pod: Manifest) -> str:
        """Begin what the pod is waiting for. Returns why it can never start, if so."""
        if states.awaits_files(pod):
            return self._run(job, replica, pod, "send", partial(self._send, job, pod)).problem
        if states.sidecar_is_running(pod):
            if states.has_exited(pod):
                self._collect(job, replica, pod)
            elif states.is_supervised(pod) and states.is_ending(pod) and states.has_started(pod):
                # Its status stands still until its last container has gone.
                self._collect(job, replica, pod, wait=True)
        elif (ended := states.sidecar_end(pod)) and not self.is_busy(job, pod):
            nothing = ended.get("message", "").strip() == scripts.NOTHING_TO_COLLECT
            if records.collected(job, replica) is None and (nothing or _never_ran(ended)):
                lost = "" if nothing else "its image has no shell; set init_image to one that has"
                records.save_collected(job, replica, Collected(lost=lost))
        return ""

    def stop(self, job: Job, replica: str, pod: Manifest, *, force: bool) -> bool:
        """For a pod that has started. True while ending the whole pod would lose files."""
        if states.is_ending(pod):
            return False
        if not states.has_exited(pod) and states.is_supervised(pod):
            return states.has_readable_log(pod) and self._signal(job, pod, force=force)
        if not states.sidecar_is_running(pod):
            return states.has_exited(pod) and states.sidecar_is_starting(pod)
        if not self._collect(job, replica, pod).done:
            return True
        result = records.collected(job, replica)
        if not (result and result.lost and states.has_exited(pod)) or result.denied:
            return False
        # A supervised pod's sidecar stays only if it has files. Any other's stays regardless.
        seen = records.files_seen(job, replica).exists()
        has_files = seen or job.spec.outputs or states.is_supervised(pod)
        # A held pod would keep from the next attempt what that needs.
        return bool(has_files) and not job.restarting and self._hold(job, replica, pod, result)

    def is_busy(self, job: Job, pod: Manifest | None = None) -> bool:
        """Whether outputs are on their way."""
        tasks = [*self._tasks.get(names.attempt_name(job), {}).items()]
        uid = pod and pod["metadata"]["uid"]
        found = (task for (of, what), task in tasks if what == "collect" and uid in (None, of))
        return any(task.busy and not task.resting for task in found)

    def finish(self, job: Job) -> None:
        """A copy may outlast its pod by a moment."""
        deadline = time.monotonic() + _FINISH_SECONDS
        while self.is_busy(job):
            if time.monotonic() > deadline:
                raise UnavailableError("its outputs are still being copied")
            time.sleep(0.02)

    def forget(self, job: Job) -> None:
        for table in (self._tasks, self._signals):
            table.pop(names.attempt_name(job), None)

    def _container(self, pod: Manifest, name: str) -> Container:
        return Container(self._api, pod["metadata"]["name"], name)

    def _run(
        self,
        job: Job,
        replica: str,
        pod: Manifest,
        purpose: str,
        action: Callable[[], None],
        give_up: Callable[[str, Exception], None] = lambda *_: None,
    ) -> _Task:
        """Begin a try, unless one is under way. Each needs a fresh sight of the pod."""
        tasks = self._tasks.setdefault(names.attempt_name(job), {})
        task = tasks.setdefault((pod["metadata"]["uid"], purpose), _Task())

        def attempt() -> None:
            try:
                with _locked(job.replica_folder(replica)):
                    action()
                task.done = True
            except Exception as error:
                task.failures.append(time.monotonic())
                late = task.failures[-1] - task.failures[0] >= self._options.start_timeout
                # An API server that is starting forbids everything for a moment.
                passing = _may_pass(error)
                early = len(task.failures) < _MIN_TRIES and (passing or _is_denial(error))
                if early or (passing and not late):
                    task.resting = True
                    time.sleep(min(_MAX_PAUSE, 0.1 * 2 ** min(len(task.failures), 10)))
                else:
                    problem = getattr(error, "strerror", None) or str(error) or repr(error)
                    with contextlib.suppress(OSError):  # a full disk; it is tried again
                        give_up(problem, error)
                        task.problem, task.done = problem, True
            finally:
                task.busy = task.resting = False
                self._changed(job.id)

        if not (task.busy or task.done):
            task.busy = True
            threading.Thread(target=attempt, daemon=True).start()
        return task

    def _send(self, job: Job, pod: Manifest) -> None:
        plan, init = records.plan(job), self._container(pod, names.INIT)
        if plan is None:
            raise OarlockError(f"its records in {job.folder} were deleted")
        with self._slots:
            if plan.restore:
                copying.send(init, job.output_folder, names.OUTPUT_DIR, "a+rwX")
            if plan.input_folder:
                copying.send(init, Path(plan.input_folder), names.INPUT_DIR, "a+rX")
        _last_command(init, scripts.RECEIVED)

    def _collect(self, job: Job, replica: str, pod: Manifest, *, wait: bool = False) -> _Task:
        sidecar = self._container(pod, names.SIDECAR)
        early, seen = not (wait or states.has_exited(pod)), records.files_seen(job, replica)

        def collect() -> None:
            if (result := records.collected(job, replica)) is None:
                if wait:
                    sidecar.sh(scripts.AWAIT_END)
                with self._slots:
                    folder, limit = records.staged(job, replica), self._options.output_limit
                    copying.fetch_outputs(sidecar, job, folder, limit, seen.touch)
                records.save_collected(job, replica, result := Collected(early=early))
            if not result.lost:
                with contextlib.suppress(OarlockError):  # then it ends with the pod
                    sidecar.sh(scripts.RELEASE)

        def give_up(why: str, error: Exception) -> None:
            denied = _is_denial(error) and not seen.exists()
            records.save_collected(job, replica, Collected(lost=why, denied=denied))

        return self._run(job, replica, pod, "collect", collect, give_up)

    def _signal(self, job: Job, pod: Manifest, *, force: bool) -> bool:
        """Have the supervisor stop its command. False if that does not work."""
        metadata, signals = pod["metadata"], self._signals.setdefault(names.attempt_name(job), {})
        key = (metadata["uid"], force)
        since, sent = signals.setdefault(key, (time.monotonic(), False))
        if sent:
            grace = 0 if force else int(metadata["annotations"][names.SUPERVISED])
            return time.monotonic() - since < grace + COPY_SECONDS
        try:
            if names.STOPPED not in metadata["annotations"]:
                # With the version, a pod that has just exited by itself is not marked.
                version = {"resourceVersion": metadata["resourceVersion"]}
                self._patch(
                    pod, {"metadata": {"annotations": {names.STOPPED: "signal"}, **version}}
                )
            main = replace(self._container(pod, names.MAIN), silence=_SIGNAL_SECONDS)
            _last_command(main, scripts.STOP, "kill" if force else "")
        except ApiError as error:
            return error.status in (404, 409)  # it has changed, and its event will bring us back
        except OarlockError:
            # Its command may have ended during an outage, which its node has yet to report.
            return time.monotonic() - since < (_SIGNAL_SECONDS if force else _REPORT_SECONDS)
        signals[key] = (time.monotonic(), True)
        return True

    def _hold(self, job: Job, replica: str, pod: Manifest, result: Collected) -> bool:
        """Take the pod out of its attempt, so that its files can still be fetched for a while."""
        if not (seconds := self._options.rescue_time):
            return False
        labels = {names.ATTEMPT_LABEL: None, names.PART_LABEL: "rescue"}
        metadata = {"labels": labels, "ownerReferences": None}
        until = result.held_until or time.time() + seconds
        deadline = {"activeDeadlineSeconds": max(1, round(until - states.start_time(pod)))}
        records.save_collected(job, replica, replace(result, held_until=until))
        try:
            self._patch(pod, {"metadata": metadata, "spec": deadline})
        except ApiError:  # it has an earlier deadline, or may not have one
            records.save_collected(job, replica, replace(result, held_until=None))
            return False
        return True

    def _patch(self, pod: Manifest, changes: Manifest) -> None:
        path = self._api.path(names.POD, pod["metadata"]["name"])
        self._api.request("PATCH", path, changes, accept=METADATA_ONLY)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """An edit of the configuration makes a second client while the first may still be copying."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "transfer-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _last_command(container: Container, script: str, *arguments: str) -> None:
    """One that ends its container, and may be killed with it."""
    try:
        container.sh(script, *arguments)
    except CommandError as error:
        if error.code != 128 + 9:
            raise


def _may_pass(error: Exception) -> bool:
    if isinstance(error, CommandError):  # its container has gone, or was not there yet
        return error.code is None or error.code > 128
    return isinstance(error, UnavailableError)


def _is_denial(error: Exception) -> bool:
    return isinstance(error, ApiError) and error.status == 403


def _never_ran(ended: Manifest) -> bool:
    return ended.get("reason") in ("StartError", "ContainerCannotRun")
