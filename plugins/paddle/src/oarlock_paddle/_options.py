"""A job file's `[options.paddle]`."""

from typing import Self

from pydantic import Field

from oarlock import JobSpec, Options

_FAULT_TOLERANT_RESTARTS = 5


class PaddleOptions(Options):
    """For jobs of the framework `paddle`."""

    fault_tolerant: bool = Field(
        default=False,
        description="In a job with parameter servers, whether the job goes on when a trainer is "
        "lost.",
    )
    restart_limit: int | None = Field(
        default=None,
        ge=0,
        le=1_000_000,
        strict=True,
        description="How often the failure of a parameter server may restart the job. Default: 5 "
        "if `fault_tolerant`; otherwise such restarts count against `max_restarts`.",
    )
    launcher: bool | None = Field(
        default=None,
        description="In a job without parameter servers, whether every replica may run Paddle's "
        "own launcher.",
    )
    passes: int = Field(
        default=1, ge=1, strict=True, description="Given to scripts as PADDLE_INIT_NUM_PASSES."
    )

    @classmethod
    def of(cls, spec: JobSpec) -> Self:
        """The job's options, with their defaults."""
        options = cls.model_validate(spec.options.get("paddle", {}))
        if options.fault_tolerant and options.restart_limit is None:
            return options.model_copy(update={"restart_limit": _FAULT_TOLERANT_RESTARTS})
        return options
