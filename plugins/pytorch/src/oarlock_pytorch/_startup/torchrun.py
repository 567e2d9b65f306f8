"""Gives the ranks the whole grace period under a torchrun too old to read it from its variable."""

from typing import Any

from oarlock_pytorch._startup.hooks import argument, count, on_import, watch


def _closes(args: list[Any], kwargs: dict[str, Any]) -> None:
    signalled = argument(args, kwargs, 1, "death_sig", None) is not None
    grace = count("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    if signalled and grace and argument(args, kwargs, 2, "timeout", None) is None:
        kwargs["timeout"] = grace


on_import(
    "torch.distributed.elastic.multiprocessing.api",
    lambda module: watch(module.PContext, "close", _closes),
)
