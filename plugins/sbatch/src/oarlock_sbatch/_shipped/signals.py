"""The signals that srun passes on to its tasks."""

import signal
import threading
from collections.abc import Callable

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def forward(send: "Callable[[int], None]", unseen: "str | None") -> None:
    """Call it before any thread starts.

    The signal named `unseen` is awaited, and has no handler. So a supervisor does not send it
    here, nor spare the script's trap for our sake, but a script's own `kill` still works.
    """
    for number in (*STOPS, signal.SIGUSR1, signal.SIGUSR2):
        if signal.Signals(number).name != unseen:
            signal.signal(number, lambda number, _: send(number))
    if unseen:
        awaited = [getattr(signal, unseen)]
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

        def wait() -> None:
            while True:
                send(signal.sigwait(awaited))

        threading.Thread(target=wait, daemon=True).start()
