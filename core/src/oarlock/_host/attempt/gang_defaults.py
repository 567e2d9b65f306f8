"""Revisits a default gang scheduler that was chosen while its runtime was out of reach."""

import contextlib
import time
from dataclasses import replace

from oarlock._contracts.gang import GangScheduler
from oarlock._host.host import Host
from oarlock._host.store.record import JobRecord
from oarlock._model.errors import InputError, UnavailableError

_RECHECK_SECONDS = 15.0


class GangDefaults:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._verdicts: dict[GangScheduler, tuple[float, str]] = {}

    def fall_back(self, job: JobRecord, gang: GangScheduler) -> JobRecord | None:
        """For a job that cannot start: the choice that submission would make now, if another."""
        host, name = self._host, job.binding.gang_scheduler
        choices = (
            host.plugins.gang_choices(gang.runtime) if job.runtime in host.config.runtimes else []
        )
        if name not in choices[:-1] or not (why := self._objection(gang)):
            return None
        gang.delete_gang(host.attempt(job))
        binding = replace(job.binding, gang_scheduler=choices[choices.index(name) + 1])
        return replace(job, binding=binding, reason=f"not using the gang scheduler {name}: {why}")

    def _objection(self, gang: GangScheduler) -> str:
        until, why = self._verdicts.get(gang, (0.0, ""))
        if time.monotonic() >= until:
            why = ""
            self._verdicts[gang] = (until := time.monotonic() + _RECHECK_SECONDS, why)
            try:
                with contextlib.suppress(UnavailableError):
                    gang.check()
            except InputError as error:
                self._verdicts[gang] = (until, why := str(error))
        return why
