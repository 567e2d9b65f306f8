"""Answers one caller in order, off the event loop, which a slow policy would hold up."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Awaitable, Callable
from functools import partial

from oarlock_extender._protocol import Protocol, Reply

# Watching for a hang-up costs more than most answers do, so it starts only after this.
_PROMPT_SECONDS = 0.1


class Caller:
    """Volcano, or one Oarlock client. Their sessions overlap, so each has its own policies."""

    def __init__(self, protocol: Protocol) -> None:
        self.paths = protocol.routes.keys()
        self._protocol = protocol
        self._turns: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    async def answer(
        self, path: str, body: bytes, hang_up: Callable[[], Awaitable[object]]
    ) -> Reply | None:
        """None if `hang_up` returns first. A request that has not begun is then dropped.

        Otherwise a slow policy would fall ever further behind a Volcano that keeps asking.
        """
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply | Exception | None] = loop.create_future()
        watcher: asyncio.Future[object] | None = None

        def watch() -> None:
            nonlocal watcher
            watcher = asyncio.ensure_future(hang_up())
            watcher.add_done_callback(lambda _: _settle(reply, None))

        timer = loop.call_later(_PROMPT_SECONDS, watch)
        self._turns.put(partial(self._take_turn, path, body, reply))
        try:
            outcome = await reply
        finally:
            timer.cancel()
            if watcher:
                watcher.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        """Requests that are waiting are answered first."""
        self._turns.put(None)

    def _serve(self) -> None:
        while turn := self._turns.get():
            turn()
        self._protocol.close()

    def _take_turn(
        self, path: str, body: bytes, reply: asyncio.Future[Reply | Exception | None]
    ) -> None:
        if reply.done():
            return
        outcome: Reply | Exception
        try:
            outcome = self._protocol.routes[path](body)
        except Exception as error:
            outcome = error
        with contextlib.suppress(RuntimeError):  # the server has stopped
            reply.get_loop().call_soon_threadsafe(_settle, reply, outcome)


def _settle(
    reply: asyncio.Future[Reply | Exception | None], outcome: Reply | Exception | None
) -> None:
    if not reply.done():
        reply.set_result(outcome)
