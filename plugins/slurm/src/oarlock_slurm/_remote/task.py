"""One of srun's tasks: starts and stops its replicas as the agent orders, and reports on them."""

import contextlib
import os
import select
import signal
import socket
import sys
from typing import Any

from . import batch, node, records, scripts
from .replica import Replica


class Task:
    def __init__(self, plan: "dict[str, Any]") -> None:
        self._plan = plan
        self._number = int(os.environ["SLURM_PROCID"])
        self._replicas: list[Replica | batch.HeldNode] = []
        self._pending = bytearray()
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        node.adopt_orphans()

    def run(self) -> None:
        host = socket.gethostname()
        _tell({"task": self._number, "host": host, "node": os.getenv("SLURMD_NODENAME", host)})
        while True:
            pause = min(filter(None, (replica.pause for replica in self._replicas)), default=None)
            ready = select.select([0, self._signals], [], [], pause)[0]
            if self._signals in ready and signal.SIGTERM in os.read(self._signals, 512):
                _tell({"interrupted": True})
                for replica in self._replicas:
                    replica.warn()  # Slurm's TERM has reached its processes too
                    replica.stop()
            orders = records.read_messages(0, self._pending) if 0 in ready else []
            if orders is None or any("exit" in order for order in orders):
                node.kill_descendants(spare=())
                return
            for order in orders:
                self._obey(order)
            self._report()

    def _obey(self, order: "dict[str, Any]") -> None:
        if "start" in order:
            names = self._plan["tasks"][self._number]
            if self._plan["batch"] and self._replicas:
                batch.cancel_steps()
            self._replicas = [Replica(self._plan, name, order["values"]) for name in names]
            self._replicas += batch.held_nodes(self._plan["held"])
            return
        for replica in self._replicas:
            if "script" in order:
                if isinstance(replica, Replica):
                    scripts.start(self._plan["folder"], order["script"], replica.name)
            elif "warn" in order:
                replica.warn()
            else:
                how = {key: order.get(key, False) for key in ("timeout", "warn_first")}
                replica.stop(force="kill" in order, **how)

    def _report(self) -> None:
        with contextlib.suppress(ChildProcessError):
            for pid, status in iter(lambda: os.waitpid(-1, os.WNOHANG), (0, 0)):
                for replica in [one for one in self._replicas if one.pid == pid]:
                    assert isinstance(replica, Replica)
                    replica.exited(status)
                    if os.WIFSIGNALED(status):  # its processes are now ours
                        node.kill_descendants(spare=[one.pid for one in self._replicas])
        for replica in self._replicas:
            for news in replica.advance():
                _tell({"replica": replica.name, **news})


def _tell(news: object) -> None:
    with contextlib.suppress(BrokenPipeError):  # the end of the input follows
        os.write(1, records.message(news))


def main() -> None:
    Task(records.read(f"{sys.argv[1]}/plan.json")).run()
