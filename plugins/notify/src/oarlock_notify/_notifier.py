"""The observer. Every command imports this module, so the work is elsewhere."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from oarlock import InputError, JobEvent, Observer
from oarlock_notify._options import JobOptions, NotifyOptions

if TYPE_CHECKING:
    from oarlock_notify._reporter import Reporter


class Notifier(Observer):
    name = "notify"
    needs_options = True
    options_model = NotifyOptions
    job_options_model = JobOptions
    option_grants = dict.fromkeys(["on"], "")
    options: NotifyOptions

    def check_options(self) -> None:
        from oarlock_notify._outbox import check_addresses

        if self.options.urls and (fault := check_addresses(self.options.urls)):
            raise InputError(fault, field="options.notify.urls")

    def submission_warnings(self, table: Mapping[str, Any]) -> Sequence[str]:
        if self.options.urls or not JobOptions.model_validate(table).on:
            return ()
        return ["no message will be sent: the configuration has no urls in [options.notify]"]

    def observe(self, event: JobEvent) -> None:
        if self.options.urls:
            own = JobOptions.model_validate(event.options).on if event.options else None
            self._reporter.observe(event, self.options.on if own is None else own)

    def run_pending(self) -> float | None:
        return self._reporter.run_pending() if self.options.urls else None

    @cached_property
    def _reporter(self) -> "Reporter":
        from oarlock_notify._reporter import Reporter

        return Reporter(self.options, self.context)
