"""`[options.placement]`, in the configuration and in a job file."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from oarlock import Duration, Integer, Options, Text

Strategy: TypeAlias = Literal["pack", "spread", "exclusive"]
_Weight = Annotated[float, Field(ge=0, le=1000, allow_inf_nan=False)]


class Weights(Options):
    """Each rule gives a node a score from 0 to 1, which is multiplied by its weight here."""

    fit: _Weight = Field(
        default=1,
        description="For how well the node suits the strategy: the fullest, the emptiest or the "
        "smallest.",
    )
    devices: _Weight = Field(
        default=2,
        description="For a node with no GPUs or other devices that the role leaves unused.",
    )
    affinity: _Weight = Field(
        default=4, description="For a node that matches the pod's preferred node affinity."
    )
    taints: _Weight = Field(
        default=6,
        description="For a node with no PreferNoSchedule taint that the pod does not tolerate.",
    )
    policies: _Weight = Field(
        default=10, description="For the score that each configured policy gives the node."
    )


class PlacementOptions(Options):
    """For the gang scheduler `placement`, which chooses the nodes for a job's pods."""

    strategy: Strategy = Field(
        default="pack", description="How nodes are chosen for jobs that name no strategy."
    )
    zone_label: Text = Field(
        default="topology.kubernetes.io/zone",
        description="The node label that names a node's zone.",
    )
    rack_label: Text = Field(
        default="topology.kubernetes.io/rack",
        description="The node label that names a node's rack.",
    )
    weights: Weights = Field(
        default_factory=Weights, description="What each rule counts for when nodes are ranked."
    )
    hold: Annotated[Duration, Field(ge=1)] = Field(
        default=60.0,
        description="How long nodes are held for a placed job, until its pods are bound to them.",
    )
    backfill: Annotated[Integer, Field(ge=0)] = Field(
        default=3,
        description="How many jobs may overtake a waiting job before nodes are reserved for it.",
    )
    history: Annotated[Integer, Field(ge=1, le=100_000)] = Field(
        default=1000, description="How many finished decisions to keep, and as many forecasts."
    )


class JobOptions(Options):
    """For runtimes whose gang scheduler is `placement`."""

    strategy: Strategy | None = Field(
        default=None, description="How nodes are chosen for this job. Default: the configuration's."
    )
