"""The error found in a replica's log. The logs are shortened from those of torch 2.13."""

import pytest

from oarlock_pytorch import PyTorch

FRAMEWORK = PyTorch(None, None)
BUG = "ValueError: bad batch"
CLOSED = (
    "RuntimeError: [/__w/pytorch/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:553] "
    "Connection closed by peer [127.0.0.1]:64223. This is typically caused by a remote worker "
    "crashing."
)
AGENT = "1225 10:19:14.859000 5583 torch/distributed/elastic/multiprocessing/api.py:1028]"
CHAINED = "During handling of the above exception, another exception occurred:"


def traceback(*errors, rank=None):
    lines = []
    for error in errors:
        lines += [CHAINED] if lines else []
        lines += ["Traceback (most recent call last):", '  File "t.py", line 9, in main']
        lines += ["    step()", error]
    return lines if rank is None else [f"[rank{rank}]: {line}" for line in lines]


def report(exits, stopped=()):
    """How torchrun ends a log; `exits` maps rank to exit code."""
    lines = [f"W{AGENT} Sending process {100 + rank} closing signal SIGTERM" for rank in stopped]
    lines += [f"E{AGENT} failed (exitcode: 1) local_rank: 1 (pid: 101) of binary: python"]
    lines += traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
    lines += ["=" * 60, "t.py FAILED", "Failures:"]
    for rank, code in {**dict.fromkeys(stopped, -15), **exits}.items():
        lines += [
            "[0]:",
            "  host      : localhost",
            f"  rank      : {rank} (local_rank: {rank % 2})",
            f"  exitcode  : {code} (pid: {100 + rank})",
            "  error_file: <N/A>",
        ]
    return [*lines, "=" * 60]


CAUSES = {
    "one rank": (traceback(BUG, rank=1), BUG),
    "before joining": (traceback(BUG), BUG),
    "after a progress bar": ([f" 10%|#  | {traceback(BUG)[0]}", *traceback(BUG)[1:]], BUG),
    "with a warning after it": (
        [*traceback(BUG), "[rank1]:[W1225 10:19:14.1 ProcessGroupNCCL.cpp:1524] Warning: leak"],
        BUG,
    ),
    "under a broken clean-up": (traceback(BUG, CLOSED, rank=1), BUG),
    "raised from another": (traceback("KeyError: 'x'", BUG, rank=1), BUG),
    "the script's own connection": (
        traceback("ConnectionRefusedError: [Errno 111] Connection refused", rank=1),
        "ConnectionRefusedError: [Errno 111] Connection refused",
    ),
    "before a sibling's secondary failure": (
        traceback(BUG, rank=3) + traceback(CLOSED, rank=2) + report({3: 1}, stopped=[2]),
        f"{BUG} (rank 3)",
    ),
    "when torchrun blames the sibling": (
        traceback(CLOSED, rank=2) + traceback(BUG, rank=3) + report({2: 1}, stopped=[3]),
        f"{BUG} (rank 3)",
    ),
    "interleaved": (
        [
            f"[default{n}]:{line}"
            for pair in zip(traceback(CLOSED, rank=0), traceback(BUG, rank=1), strict=True)
            for n, line in enumerate(pair)
        ]
        + report({0: 1, 1: 1}),
        f"{BUG} (rank 1)",
    ),
    "the same in two ranks at once": (
        [*traceback(BUG)[:2], *traceback(BUG), *traceback(BUG)[2:], *report({0: 1, 1: 1})],
        f"{BUG} (rank 0)",
    ),
    "printed by the script": (
        traceback(BUG) + traceback(CLOSED, rank=2) + report({2: 1, 3: 1}),
        f"{BUG} (rank 3)",
    ),
    "in the report too": (
        [*traceback(BUG), *report({3: 1}), "  traceback : Traceback (most recent call last):"],
        f"{BUG} (rank 3)",
    ),
    "killed": (
        ["step 5", *traceback(CLOSED, rank=2), *report({2: 1, 3: -9})],
        "rank 3 was killed by SIGKILL",
    ),
    "crashed": (
        ["Fatal Python error: Segmentation fault", *report({3: -11}, stopped=[2])],
        "rank 3 was killed by SIGSEGV; its last output was: Fatal Python error: Segmentation fault",
    ),
    "exited": (
        ["no data", *report({3: 7}, stopped=[2])],
        "rank 3 exited with code 7; its last output was: no data",
    ),
    "exited silently": (report({3: 7}), "rank 3 exited with code 7"),
    "a port in use": (
        traceback("torch.distributed.DistNetworkError: EADDRINUSE, address already in use"),
        "torch.distributed.DistNetworkError: EADDRINUSE, address already in use",
    ),
}
SECONDARY = {
    "one rank": traceback(CLOSED, rank=0),
    "wrapped by the script": traceback(CLOSED, "RuntimeError: training failed", rank=0),
    "after a handled error": traceback(BUG) + traceback(CLOSED, rank=0),
    "every rank": traceback(CLOSED, rank=0) + traceback(CLOSED, rank=1) + report({0: 1, 1: 1}),
    "with a stopped sibling": traceback(CLOSED, rank=1) + report({1: 1}, stopped=[0]),
    "with a sibling that had to be killed": (
        traceback(CLOSED, rank=1) + report({1: 1, 0: -9}, stopped=[0])
    ),
    "an abort": [
        "terminate called after throwing an instance of 'gloo::IoException'",
        "  what():  [pair.cc:537] Read error [127.0.0.1]:60606: Connection reset by peer",
        *report({0: -6}),
    ],
    "the store": traceback("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes."),
    "NCCL": traceback(
        "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a "
        "network error",
        rank=0,
    ),
}


@pytest.mark.parametrize("case", CAUSES)
def test_the_cause_is_found(case):
    lines, cause = CAUSES[case]
    assert FRAMEWORK.find_error(lines) == cause
    assert not FRAMEWORK.is_collateral(cause)


@pytest.mark.parametrize("case", SECONDARY)
def test_a_dead_peer_is_a_secondary_failure(case):
    assert FRAMEWORK.is_collateral(FRAMEWORK.find_error(SECONDARY[case]))


@pytest.mark.parametrize(
    "lines", [[], ["[rank0]: loss 0.1"], traceback(BUG) + [f"step {n}" for n in range(100)]]
)
def test_a_log_that_ends_well_has_no_error(lines):
    assert FRAMEWORK.find_error(lines) is None


def test_a_ranks_exit_code_is_read_from_torchruns_report():
    assert FRAMEWORK.inner_exit_codes(report({1: 42, 2: -11}, stopped=[0])) == {42, 139}
