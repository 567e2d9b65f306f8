"""The runtime suite's check of a runtime that restarts a failed gang by itself."""

from dataclasses import replace

from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job, RestartPlan, RetryBudget
from oarlock.testing._pod_checks import PodChecks
from oarlock.testing._suite import eventually, require

# The first attempt fails, and the second runs until it is stopped.
_SCRIPT = 'echo "$0 after $1"; [ "$0" = 1 ] || exec sleep 600; exit 1'


class RestartChecks(PodChecks):
    def test_it_restarts_a_gang_by_itself(self, runtime: RuntimeClient, job: Job) -> None:
        self._needs(runtime, "restarts")
        plan = RestartPlan(budgets={"worker": RetryBudget("max_restarts", 1)})
        numbers = (job.placeholder("attempt"), job.placeholder("restarts"))
        pods = self._pods(runtime, job, _SCRIPT, *numbers)
        first = self._launch(runtime, replace(job, restart_plan=plan), pods)
        second = replace(first, attempt=2, restarts=1, retries={"max_restarts": 1})
        try:
            fix = "it claims restarts, so has_restarted must come true after a failure"
            eventually(lambda: runtime.has_restarted(first), self.patience, fix)
            self._end(runtime, replace(first, restarting=True))
            runtime.release(replace(first, restarting=True))
            runtime.create_pods(replace(second, launched=False), pods)
            self._until(runtime, second, "running", "release must spare the attempt that follows")
            log = eventually(lambda: self._log(runtime, second), self.patience, "it must print")
            require(log == ["2 after 1"], f"fill in attempt and restarts, and start once: {log}")
        finally:
            self._end(runtime, second, force=True)
            runtime.release(second)
