"""Limits on the files that people give Oarlock."""

from oarlock._model.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# Characters plus values, once YAML aliases are expanded. A file without aliases stays below it.
MAX_EXPANDED = 2 * MAX_BYTES


def too_deep() -> InputError:
    return InputError(f"is nested deeper than the limit of {MAX_DEPTH} levels")
