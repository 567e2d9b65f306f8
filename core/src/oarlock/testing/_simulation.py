"""The real host, on the in-memory runtime, one step at a time and with no other process."""

from collections.abc import Collection, Sequence
from pathlib import Path
from types import SimpleNamespace

from oarlock._client.client import Client
from oarlock._client.connection import Connection
from oarlock._controller.observers import Observers
from oarlock._controller.reconcilers import Reconcilers
from oarlock._host.attempt.removal import remove_expired
from oarlock._host.home import Home
from oarlock._host.host import Host
from oarlock._host.opening import open_host
from oarlock._model.errors import OarlockError, describe
from oarlock._plugins.hookspecs import hookimpl
from oarlock._plugins.loader import Loader
from oarlock._plugins.registry import PluginInfo
from oarlock.testing._memory import MemoryCluster

_BASE = '[runtimes.local]\ntype = "memory"\n'
_MAX_ROUNDS = 1000


class Simulation:
    """A scratch host whose runtime `local` is a `MemoryCluster`.

    Nothing happens until `settle` or `advance`. `plugins` are modules or objects with hooks,
    loaded beside the installed ones. `errors` collects what the controller would log and retry.

    The observers in `plugins` get events, and are retried by the simulated clock. An installed one
    might send real messages, so it gets none unless `observers` names it.
    """

    def __init__(
        self,
        home: Path,
        config: str = "",
        plugins: Sequence[object] = (),
        *,
        observers: Collection[str] = (),
    ) -> None:
        self.cluster = MemoryCluster()
        self.errors: list[Exception] = []
        self.warnings: list[str] = []
        loader = Loader()
        memory = SimpleNamespace(oarlock_runtimes=hookimpl(lambda: [self.cluster.runtime]))
        for number, plugin in enumerate([memory, *plugins]):
            info = PluginInfo(name=f"simulated-{number}", distribution="simulation")
            loader.add(info, lambda plugin=plugin: plugin)  # type: ignore[misc]
            if error := loader.registry.plugins[-1].error:
                raise OarlockError(f"{plugin} did not load: {error}")
        self._observing = {*loader.registry.observers, *observers}
        registry = loader.discover()
        for name in self._observing - registry.observers.keys():
            raise registry.missing("observer", name, [*registry.observers], "observers")
        self._connection = _Connection(Home(home), None, self.warnings.append)
        self._connection.config = None
        self._connection.registry = registry
        self._connection.clock = self.cluster.clock
        self._connection.simulation = self
        self.client = Client(home)
        self.client._connect(self._connection)
        self._reconcilers: Reconcilers | None = None
        self.configure(config)

    def configure(self, config: str) -> None:
        """Replace the configuration. Keys before the first table are those of `local`."""
        home = self._connection.home
        home.create()
        own = "[runtimes.local]" in config
        home.default_config.write_text(config if own else _BASE + config)
        self._connection.current_host()
        self.restart()

    def restart(self) -> None:
        """Forget all that the controller held in memory, as if it had been killed."""
        self._close_reconcilers()
        # Made now, so that it also sees a job that ends before the first `settle`.
        self._observers = Observers(
            self._connection.host,
            only=self._observing,
            clock=self.cluster.clock,
            failed=self._observer_failed,
        )

    def settle(self) -> None:
        """Reconcile, admit and deliver events until nothing changes."""
        if self._reconcilers is None:
            self._reconcilers = Reconcilers(self._controller_host(), _ignore, _ignore)
        reconcilers, store = self._reconcilers, self._reconcilers.host.store
        for _ in range(_MAX_ROUNDS):
            before = store.stamp()
            steps = [(reconcilers.reconciler.reconcile, job) for job in store.active_ids()]
            for step, key in steps:
                try:
                    step(key)
                except Exception as error:
                    self.errors.append(error)
            for runtime in {queue.runtime for queue in reconcilers.host.queues.settings()}:
                reconcilers.admitter(runtime).admit()
            remove_expired(reconcilers.host)
            for name in self._observers.names:
                while self._observers.deliver(name) == 0:
                    pass
            if store.stamp() == before:
                return
        raise AssertionError("the host never came to rest")

    def advance(self, seconds: float) -> None:
        """Settle, move the clock, and settle again."""
        self.settle()
        self.cluster.clock.now += seconds
        self.settle()

    def close(self) -> None:
        """Shut the simulated host down, and close its client."""
        self._close_reconcilers()
        self.client.close()

    def _close_reconcilers(self) -> None:
        if self._reconcilers:
            self._reconcilers.close()
        self._reconcilers = None

    def _observer_failed(self, error: BaseException) -> None:
        self.errors.append(error if isinstance(error, Exception) else OarlockError(describe(error)))

    def _controller_host(self) -> Host:
        host = self._connection.host
        return open_host(host.home, host.store, registry=host.registry, clock=host.clock)[0]


class _Connection(Connection):
    """Instead of waiting for a controller, a blocking verb moves the simulation on."""

    simulation: Simulation

    def wake_controller(self, *, fork: bool = False) -> None:
        pass

    def ensure_controller(self) -> None:
        pass

    def pause(self, seconds: float) -> None:
        self.simulation.advance(1.0)


def _ignore(_key: str) -> None:
    pass
