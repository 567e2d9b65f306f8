"""The batch job: runs attempts in its allocation until one is the last, and records each."""

import contextlib
import os
import sys
import time
from typing import Any

from . import code, inputs, outputs, records, scripts, slurm, verdicts
from .rules import Rules
from .slurm import RefusedError
from .step import Step

_POLL_SECONDS = 0.5
# Slurm signals a job's processes one by one, so a replica may exit before we hear of that.
_SETTLE_SECONDS = 0.2
_LIMIT_MARGIN = 5.0
# Longer than Slurm usually takes to call a silent node failed.
_STUCK_SECONDS = 420.0
_ENDED = ("succeeded", "failed", "terminated")


class Attempt:
    """Once it has a `cause` to end, the host sees no more of it until every replica is gone.

    Otherwise it would blame the peers of a dead node, or take a saved checkpoint for a success.
    """

    def __init__(self, agent: "Agent", number: int, pause: float) -> None:
        self._agent, self._plan, self._step = agent, agent.plan, agent.step
        self.number = number
        self._not_before = time.monotonic() + pause
        self._sent = self._killed = False
        self._serial = 0
        # Of what the replicas were warned, and those that left with 0 when warned of the limit.
        self._warned: set[str] = set()
        self._left: set[str] = set()
        self.cause: str | None = None
        self.replicas: dict[str, Any] = {n: {"status": "pending"} for n in self._plan["replicas"]}

    def run(self) -> bool:
        """False if Slurm ended it. Only Slurm can then say why."""
        self.publish()
        while not (self._step.interrupted or self.cause):
            self.cause = self._reason_to_stop() or self._verdict()
            if not self.cause:
                self._advance()
        verdict_stands = self.cause == "succeeded" and not self._step.interrupted
        self._step.send(stop=self.number, timeout=self.cause == "timeout", warn_first=self._warns())
        stuck_at = time.monotonic() + self._plan["grace_period"] + _STUCK_SECONDS
        while self._sent and self._going() and not self._step.ended:
            if time.monotonic() > stuck_at:
                self._step.abandon(f"{self._going()[0]} could not be killed")
            if self._agent.request().get("force") and not self._killed:
                self._step.send(kill=self.number)
                self._killed = True
            self._hear(_POLL_SECONDS)
        doubtful = (self._step.interrupted or float("inf")) - 5 * _SETTLE_SECONDS
        for replica in self.replicas.values():
            late = not verdict_stands and replica.get("finished", 0) > doubtful
            if late or replica["status"] not in _ENDED:
                replica["status"] = "terminated"
        return verdict_stands or not self._step.interrupted

    def _warns(self) -> bool:
        """Whether the stop begins with the warning signal, since the job will go on later."""
        request = self._agent.request()
        for_now = self.cause == "limit" or (self.cause == "stopped" and request.get("interrupted"))
        return bool(for_now and self._plan["warn_signal"] and not request.get("force"))

    def _going(self) -> "list[str]":
        return [name for name, one in self.replicas.items() if one["status"] not in _ENDED]

    def _advance(self) -> None:
        wait = _POLL_SECONDS
        if not self._sent and len(self._step.tasks) == len(self._plan["tasks"]):
            wait = min(wait, max(0.0, self._not_before - time.monotonic()))
            if not wait:
                self._start()
        if self._sent and self._plan["warn_signal"]:
            wait = min(wait, self._warn_when_due())
        if self._hear(wait) and not self._step.interrupted and not self._ending():
            self.publish()

    def _warn_when_due(self) -> float:
        """Returns the seconds until the next warning."""
        plan, limit, never = self._plan, self._agent.limit, float("inf")
        due, to_timeout = {}, never
        if plan["time_left"] is not None:
            to_timeout = plan["time_left"] - self._agent.ran_for - self.ran()
            due["timeout"] = to_timeout - plan["warn_before"]
        to_limit = limit - (time.monotonic() - self._agent.began) if limit else never
        # Usually the limit is just the timeout, counted from a moment earlier.
        if limit and (plan["continues"] or to_limit + _LIMIT_MARGIN < to_timeout):
            due["limit"] = to_limit - min(plan["warn_before"], limit / 2)
        now = {end for end, seconds in due.items() if seconds <= 0} - self._warned
        if now:
            self._warned |= now
            self._step.send(warn=self.number)
        return float(min((seconds for seconds in due.values() if seconds > 0), default=never))

    def _start(self) -> None:
        restarts = self._agent.rules.retries.get("max_restarts", 0)
        values = {"attempt": str(self.number), "restarts": str(restarts)}
        values["secret"] = os.urandom(32).hex()
        for number, names in enumerate(self._plan["tasks"]):
            for name in names:
                values[name] = self._step.tasks[number]["host"]
                self.replicas[name]["node"] = self._step.tasks[number]["node"]
        values.update(dict.fromkeys(self._plan["held"], self._step.tasks[0]["host"]))
        self._step.send(start=self.number, values=values)
        self._sent = True

    def _hear(self, timeout: float) -> bool:
        found = self._step.receive(timeout)
        for news in found:
            name = news.pop("replica")
            self.replicas[name].update(news)
            if "limit" in self._warned and news.get("status") == "succeeded":
                self._left.add(name)
        self._agent.serve_scripts(self)
        return bool(found)

    def _ending(self) -> "str | None":
        if any(replica.get("taken") for replica in self.replicas.values()):
            return "port"
        return self._agent.rules.verdict(self.replicas)

    def _verdict(self) -> "str | None":
        if not self._ending():
            return None
        until = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < until and not self._step.ended:
            self._hear(max(0.0, until - time.monotonic()))
        # A script that has saved and left has not finished, whatever its peers make of that.
        ending, goes_on = self._ending(), "limit" in self._warned and self._plan["continues"]
        return "limit" if ending and (self._left or (goes_on and ending == "failed")) else ending

    def _reason_to_stop(self) -> "str | None":
        request, plan = self._agent.request(), self._plan
        if request.get("final") or request.get("attempt") == self.number:
            return "stopped"
        if plan["time_left"] is not None and self._agent.ran_for + self.ran() >= plan["time_left"]:
            return "timeout"
        if plan["continues"]:
            # Before Slurm's own signal, so that replicas get their whole grace period.
            early = min(plan["grace_period"] + _LIMIT_MARGIN, plan["limit"] / 2)
            if time.monotonic() - self._agent.began >= plan["limit"] - early:
                return "limit"
        return None

    def started_at(self) -> "float | None":
        starts = [replica["started"] for replica in self.replicas.values() if "started" in replica]
        return min(starts, default=None)

    def ran(self) -> float:
        now = time.time()
        return now - (self.started_at() or now)

    def state(self, **more: object) -> "dict[str, Any]":
        self._serial += 1
        left = {name: {**self.replicas[name], "status": "terminated"} for name in self._left}
        more.update(replicas={**self.replicas, **left}, warned=sorted(self._warned))
        return {"serial": self._serial, "time": time.time(), **more}

    def publish(self, **more: object) -> None:
        folder = f"{self._plan['folder']}/attempt-{self.number}"
        with contextlib.suppress(OSError):  # a full disk must not end the training
            os.makedirs(folder, exist_ok=True)
            records.write(f"{folder}/state.json", self.state(**more))


class Agent:
    def __init__(self, plan: "dict[str, Any]", began: float) -> None:
        self.plan = plan
        self.began = began
        self._started_at: float | None = plan["started_at"]
        self.ran_for = 0.0
        self.limit: float | None = plan["limit"] or (
            _given_limit() if plan["warn_signal"] else None
        )
        self.rules = Rules(plan)
        with contextlib.suppress(OSError):  # for `entering`
            by_gpus = any(name.startswith("SLURM_GPUS") for name in os.environ)
            about = {"python": sys.executable, "gpu_flag": "--gpus=" if by_gpus else "--gres=gpu:"}
            records.write(f"{plan['folder']}/agent.json", about)
        self.step = Step(plan)
        self._scripts = scripts.Collector(plan["folder"], self.step)
        self._present: list[str] = []
        self._request: dict[str, Any] = {}
        self._looked_at = 0.0

    def request(self) -> "dict[str, Any]":
        """The host's latest request to stop."""
        if time.monotonic() - self._looked_at > _POLL_SECONDS / 2:
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._present = records.names(self.plan["folder"])
                if "stop" in self._present:
                    self._request = records.read(f"{self.plan['folder']}/stop") or self._request
        return self._request

    def serve_scripts(self, attempt: Attempt) -> None:
        self.request()  # which lists the folder
        with contextlib.suppress(OSError):
            own = {k: v for k, v in attempt.replicas.items() if k not in self.plan["held"]}
            self._scripts.accept(self._present, attempt.number, own)
        self._scripts.collect()

    def run(self) -> int:
        attempt = Attempt(self, self.plan["attempt"], 0)
        while attempt.run():
            self.ran_for += attempt.ran()
            self._started_at = self._started_at or attempt.started_at()
            again = attempt.cause in ("failed", "stopped") and not self.request().get("final")
            pause = self.rules.restart(attempt.replicas) if again else None
            if pause is None:
                self.step.close()
                self._finish(attempt)
                return int(attempt.cause not in ("succeeded", "stopped", "limit"))
            state = attempt.state(over=True, cause=attempt.cause, next=True)
            self._insist(attempt.number, state)
            self._keep(attempt)
            attempt = Attempt(self, attempt.number + 1, pause)
        attempt.publish(interrupted=self.step.interrupted)
        self.step.close()
        if self.plan["outputs"]:
            attempt.publish(interrupted=self.step.interrupted, kept=self._keep(attempt))
        return 1

    def _keep(self, attempt: Attempt) -> "dict[str, Any] | None":
        return outputs.keep(self.plan) if attempt.started_at() else None

    def _finish(self, attempt: Attempt) -> None:
        plan = self.plan
        if plan["outputs"] or plan["place"]:  # the verdict stands even if we are killed meanwhile
            attempt.publish(over=True, cause=attempt.cause)
        kept = self._keep(attempt)
        restarted = attempt.number > plan["attempt"]
        status = self.rules.certain(attempt.cause, attempt.replicas, restarted)
        if kept and kept["problem"]:  # the host tries again
            status = ""
        if status and plan["place"]:
            code.thin_out(os.path.dirname(plan["folder"]))
        self._insist(attempt.number, attempt.state(over=True, cause=attempt.cause, kept=kept))
        if status:
            ends = [one["finished"] for one in attempt.replicas.values() if "finished" in one]
            took = self._started_at and round(max(ends, default=time.time()) - self._started_at, 3)
            verdicts.write(plan["root"], plan["job"], status, took, os.environ["SLURM_JOB_ID"])

    def _insist(self, number: int, state: "dict[str, Any]") -> None:
        """The host cannot do without a verdict, so this waits out a full disk for a while."""
        folder = f"{self.plan['folder']}/attempt-{number}"
        for tries_left in reversed(range(120)):
            try:
                os.makedirs(folder, exist_ok=True)
                if state.get("next"):
                    records.write(f"{folder}/state.json", state)
                else:
                    end = {"attempt": number, "state": state}
                    records.write(f"{self.plan['folder']}/end.json", end)
                return
            except OSError:
                if not tries_left:
                    raise
                time.sleep(5)


def _given_limit() -> "float | None":
    """The site's default, for an allocation that asked for no time limit."""
    with contextlib.suppress(slurm.NoAnswerError, RefusedError):
        job = f"--jobs={os.environ['SLURM_JOB_ID']}"
        return slurm.seconds(slurm.run("squeue", "--noheader", "--all", job, "--format=%l"))
    return None


def _prepare(plan: "dict[str, Any]") -> "dict[str, str] | None":
    """The `cause` and the `message`, if no replica may start."""
    try:
        obstacle = verdicts.obstacle(plan)
        if obstacle:
            return {"cause": "early", "message": obstacle}
        os.makedirs(plan["output"], exist_ok=True)
        if plan["unpack_later"]:
            code.unpack(f"{plan['folder']}/code.tar.gz", plan)
        if plan["in_place"] and plan["resumes"]:
            outputs.restore_in_place(plan)
        if plan["input"]:
            inputs.prepare(plan["root"], plan["input"], plan["points"])
    except (OSError, RefusedError) as error:
        return {"cause": "unprepared", "message": str(error)}
    return None


def main() -> None:
    began = time.monotonic()
    if not records.claim(".", os.environ["SLURM_JOB_ID"]):
        sys.exit("oarlock: this allocation has been run or cancelled already")
    plan = records.read("plan.json")
    why = _prepare(plan)
    if why:
        state = {"serial": 1, "time": time.time(), "replicas": {}, "over": True, **why}
        records.write("end.json", {"attempt": plan["attempt"], "state": state})
        sys.exit(f"oarlock: {why['message']}")
    sys.exit(Agent(plan, began).run())
