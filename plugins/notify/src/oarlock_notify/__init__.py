"""Messages about jobs, through Apprise."""

from oarlock import Observer, hookimpl
from oarlock_notify._notifier import Notifier

__all__: list[str] = []

OARLOCK_API = 1


@hookimpl
def oarlock_observers() -> list[type[Observer]]:
    return [Notifier]
