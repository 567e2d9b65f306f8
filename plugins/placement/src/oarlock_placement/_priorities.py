"""Ranks the nodes that could take a role. Each priority runs from 0 to 1, and has a weight."""

import numpy as np

from oarlock_placement._candidates import Candidates, Scores
from oarlock_placement._objects import is_resource
from oarlock_placement._options import Strategy, Weights
from oarlock_placement._request import Shape


def score(candidates: Candidates, shape: Shape, strategy: Strategy, weights: Weights) -> Scores:
    fleet = candidates.fleet
    screen = fleet.screen(shape)
    total = weights.fit * _fit(candidates, shape, strategy)
    total += weights.affinity * screen.preference
    total += weights.taints * screen.untainted
    unused = [name for name in fleet.devices if name not in shape.usage]
    for name in unused:
        total += weights.devices / len(unused) * (fleet.total(name) == 0)
    return total


def _fit(candidates: Candidates, shape: Shape, strategy: Strategy) -> Scores:
    """How full the node would be with one more replica; for `spread`, how empty."""
    fleet = candidates.fleet
    names = [name for name in shape.usage if is_resource(name)] or ["pods"]
    full = np.zeros(len(fleet.nodes))
    for name in names:
        full += (candidates.used(name) + float(shape.usage[name])) * fleet.share(name)
    full = np.minimum(full / len(names), 1)
    return 1 - full if strategy == "spread" else full
