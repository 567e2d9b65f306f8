"""Finding the error in the ends of Paddle's logs."""

import pytest

from oarlock_paddle import PaddleJob

INFO = "I1225 10:24:52.472870  8488 brpc_ps_client.cc:683] BrpcPsClient::flush begin\n"
NO_PSERVER = (
    "E1225 10:24:49.595377  8368 brpc_ps_client.cc:383] request cmd_id:0 failed, "
    "err:[E112]Not connected to 127.0.0.1:22499 yet, server_id=0\n"
)
GLOO = (
    "RuntimeError: [/paddle/third_party/gloo/gloo/transport/tcp/pair.cc:584] "
    "TIMEOUT self_rank = 0 pair_rank = 1 peer_str = [127.0.0.1]:59264"
)
PUSH = "ValueError: (InvalidArgument) push dense param failed, status[-1]"
NO_PS_CORE = "AttributeError: module 'paddle.base.libpaddle' has no attribute 'DistFleetWrapper'"
ADVICE = "parameter servers need paddlepaddle 3.0.0, with protobuf 4.25 and numpy 1.26"
BAD = "ValueError: bad batch"


def raised(exception):
    return f'Traceback (most recent call last):\n  File "train.py", line 5\n{exception}\n'


def signalled(name):
    return f"""\
--------------------------------------
C++ Traceback (most recent call last):
--------------------------------------
0   paddle::distributed::BrpcPsServer::Start(std::string const&, unsigned int)
----------------------
Error Message Summary:
----------------------
FatalError: `{name}` is detected by the operating system.
  [TimeInfo: *** Aborted at 1798194237 (unix time) ***]
  [SignalInfo: *** SIGSEGV (@0x0) received by PID 7493 (TID 0x7fb77f4a9b80) from PID 0 ***]
"""


ABORTED = signalled("Process abort signal")


@pytest.mark.parametrize(
    ("log", "error", "collateral"),
    [
        (raised(BAD) + INFO * 50 + NO_PSERVER, BAD, False),
        (raised(BAD) + "LAUNCH INFO 2026-12-25 10:23:57,943 Exit code -15", BAD, False),
        (raised(GLOO) + signalled("Termination signal"), GLOO, True),
        (raised(PUSH) + INFO, PUSH, True),
        (NO_PSERVER + ABORTED + NO_PSERVER, "Not connected to 127.0.0.1:22499 yet", True),
        ("  what():  std::bad_alloc\n" + ABORTED, "std::bad_alloc", False),
        (
            raised("OSError: handled") + signalled("Segmentation fault"),
            "FatalError: `Segmentation fault` is detected by the operating system",
            False,
        ),
        (
            raised(NO_PS_CORE),
            f"{NO_PS_CORE} ({ADVICE})",
            False,
        ),
    ],
    ids=["noise", "launcher", "gloo", "push", "brpc", "c++", "segfault", "new-wheel"],
)
def test_the_error_and_whether_a_peer_caused_it(log, error, collateral):
    paddle = PaddleJob(runtime=None, gang=None)
    assert paddle.find_error(log.splitlines()) == error
    assert paddle.is_collateral(error) == collateral


def test_a_healthy_log_has_no_error():
    assert PaddleJob(runtime=None, gang=None).find_error([INFO, "step 1: loss 0.1"]) is None
