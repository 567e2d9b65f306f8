"""A seeded linear-regression problem, so that nothing is downloaded."""

import numpy as np

FEATURES = 8
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES).reshape(FEATURES, 1)
TRUE_BIAS = 0.5


def batches(seed, count, size=32):
    """Pairs of inputs and targets. Each seed gives different samples of the same problem."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        inputs = random.normal(size=(size, FEATURES))
        targets = inputs @ TRUE_WEIGHTS + TRUE_BIAS + random.normal(scale=0.01, size=(size, 1))
        yield inputs.astype("float32"), targets.astype("float32")
