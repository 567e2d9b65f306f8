"""`[options.placement]`, in the configuration and in a job file."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from oarlock import Duration, Integer, Options, Text

Strategy: TypeAlias = Literal["pack", "spread", "exclusive"]
_Weight = Annotated[float, Field(ge=0, le=1000, allow_inf_nan=False)]


class Weights(Options):
    """Each priority scores a node from 0 to 1; these say what that is worth."""

    fit: _Weight = Field(default=1, description="Fullest, emptiest or smallest, by strategy.")
    devices: _Weight = Field(default=2, description="Has no devices that the role does not use.")
    affinity: _Weight = Field(default=4, description="Preferred node affinity.")
    taints: _Weight = Field(default=6, description="Has no untolerated PreferNoSchedule taint.")
    policies: _Weight = Field(default=10, description="Each configured policy's scores.")


class PlacementOptions(Options):
    strategy: Strategy = Field(default="pack", description="For jobs that name none.")
    zone_label: Text = "topology.kubernetes.io/zone"
    rack_label: Text = "topology.kubernetes.io/rack"
    weights: Weights = Field(default_factory=Weights)
    hold: Annotated[Duration, Field(ge=1)] = Field(
        default=60.0, description="How long a placed gang has to be bound to its nodes."
    )
    backfill: Annotated[Integer, Field(ge=0)] = Field(
        default=3,
        description="How many gangs may overtake a waiting one before nodes are reserved.",
    )
    history: Annotated[Integer, Field(ge=1, le=100_000)] = Field(
        default=1000, description="How many finished decisions to keep, and as many forecasts."
    )


class JobOptions(Options):
    strategy: Strategy | None = None
