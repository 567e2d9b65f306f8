"""The verb behind `oarlock usage`."""

from typing import Self

from pydantic import FiniteFloat, model_validator

from oarlock import InputError, Options, Verb, VerbContext

_DECIMALS = 7  # of an hour: under a millisecond


class _Period(Options):
    """In seconds since the epoch. It ends now unless `until` is given."""

    since: FiniteFloat = 0.0
    until: FiniteFloat | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.until is not None and self.until <= self.since:
            raise InputError("must be later than since", field="until")
        return self


class UsageVerb(Verb):
    """Returns `totals` and `warnings`. Every token may see what others hold, and so the totals."""

    name = "usage"
    arguments_model = _Period
    access = "read"

    def run(self, context: VerbContext, arguments: _Period) -> object:
        from oarlock import Administration

        warnings: list[str] = []
        home = Administration(context.client, warn=warnings.append)
        totals = [
            {
                "user": total.user,
                "queue": total.queue,
                "gpu_hours": round(total.gpu_hours, _DECIMALS),
                "cpu_hours": round(total.cpu_hours, _DECIMALS),
            }
            for total in home.usage(arguments.since, arguments.until)
        ]
        return {"totals": totals, "warnings": warnings}
