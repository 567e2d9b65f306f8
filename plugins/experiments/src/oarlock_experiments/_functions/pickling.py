"""The submitter's end of cloudpickle."""

import marshal
import pickle
import weakref
from types import CodeType
from typing import IO, Any

import cloudpickle

_SENT_CLASSES = weakref.WeakSet[type]()


def dump(value: object, file: IO[bytes]) -> None:
    _Pickler(file).dump(value)


def load(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle may drop its file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and issubclass(type(value), type):
            _SENT_CLASSES.add(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    """Leaves a class alone when it comes back.

    cloudpickle would replace its methods with copies that no longer see this program's globals.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) == ("cloudpickle.cloudpickle", "_class_setstate"):
            return lambda kind, state: kind if kind in _SENT_CLASSES else found(kind, state)
        return found
