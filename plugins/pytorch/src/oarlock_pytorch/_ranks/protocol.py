"""What the rank launcher and the plugin must agree on."""

SOURCE_VARIABLE = "OARLOCK_RANK_LAUNCHER"
REPORT = "oarlock: rank "
QUOTE = "oarlock: | "
NO_OUTPUT = ", and printed nothing"
TRACEBACK = "Traceback (most recent call last):"
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Only from torch's transports: a script's own ConnectionError is a real failure.
SECONDARY_FAILURE = (
    r"(?:RuntimeError|Dist\w+Error|Rendezvous\w*Error|what\(\)|gloo|NCCL).*?"
    r"(?i:connection (?:reset|closed|refused|was likely closed)|broken pipe|socket closed"
    r"|failed to recv|connectFullMesh|remote process exited|ncclRemoteError"
    r"|timed out waiting|collective operation timeout)"
    r"|RendezvousClosedError|RendezvousConnectionError"
)
# Oarlock sets these itself, or torchrun does for its ranks.
_GIVEN = (
    *("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT", "PET_RDZV_ID", "PET_LOCAL_ADDR"),
    *("PET_NNODES", "PET_NODE_RANK", "PET_NPROC_PER_NODE", "TORCHELASTIC_RUN_ID"),
    *("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_USE_AGENT_STORE"),
    *("TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"),
)


def is_torchrun_setting(variable: str) -> bool:
    """Whether it asks for a feature that only torchrun has, as PET_TEE does."""
    return variable.startswith(("PET_", "TORCHELASTIC_")) and variable not in _GIVEN
