"""The code that each Python process of a replica runs as it starts. See `_bundle` for its rules."""

from oarlock_pytorch._bundle import bundle

# Modules that matter only once one of these packages is imported.
_DEFERRED = {
    "lightning": ("lightning", "pytorch_lightning", "lightning_fabric"),
    "accelerate": ("accelerate", "transformers"),
    "torchrun": ("torch.distributed.elastic",),
}


def source(**settings: object) -> str:
    """`settings` are the attributes of `hooks.Settings`."""
    deferred = (
        f"defer({bundle('_startup', module)!r}, *{packages})\n"
        for module, packages in _DEFERRED.items()
    )
    return f"SETTINGS = {settings!r}\n{bundle('_startup', 'hooks', 'meetings')}{''.join(deferred)}"
