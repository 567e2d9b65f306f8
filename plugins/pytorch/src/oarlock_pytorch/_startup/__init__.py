"""The code that each Python process of a replica runs as it starts. See `_bundle` for its rules."""

from oarlock_pytorch._bundle import bundle


def source(**settings: object) -> str:
    """`settings` are the attributes of `hooks.Settings`."""
    code = bundle("_startup", "hooks", "meetings", "lightning", "accelerate", "torchrun")
    return f"SETTINGS = {settings!r}\n{code}"
