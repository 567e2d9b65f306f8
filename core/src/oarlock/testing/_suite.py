"""What the conformance suites share, and the checks that apply to every kind of plugin."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pytest
from pydantic import BaseModel

from oarlock._contracts.runtime import RuntimeClient, RuntimeContext
from oarlock._host.store.queues import StoredQueues
from oarlock._host.store.store import Store
from oarlock._model.attempt import Job
from oarlock._model.errors import describe
from oarlock._model.options import parse_options
from oarlock._model.spec import JobSpec
from oarlock._plugins.loader import Loader
from oarlock.testing._memory import MemoryCluster

_Value = TypeVar("_Value")
# Modules of other projects that a plugin may add to every command's start.
_MAX_IMPORTS = 25
_HEAVY = {"torch", "paddle", "jax", "tensorflow", "xgboost", "numpy", "kubernetes", "fastapi"}
_LIST_IMPORTS = """
import importlib, json, sys
sys.path[:] = json.loads(sys.argv[2])
import click, importlib.metadata, oarlock
oarlock.Client, oarlock.hookimpl, oarlock.Options()
if sys.argv[3] == "False":  # one that is not installed lives in a test module
    import oarlock.testing
before = set(sys.modules)
importlib.import_module(sys.argv[1])
print("\\n" + json.dumps(sorted(set(sys.modules) - before)))
"""


def require(condition: object, fix: str) -> None:
    __tracebackhide__ = True
    if not condition:
        pytest.fail(fix)


@contextlib.contextmanager
def must_not_raise(fix: str) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except Exception as error:
        raise pytest.fail.Exception(f"{fix} (it raised {describe(error)})") from error


def eventually(probe: Callable[[], _Value | None], seconds: float, fix: str) -> _Value:
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        require(time.monotonic() < deadline, f"{fix} (waited {seconds:g} s)")
        time.sleep(0.02)
    return value


def attempt_of(spec: JobSpec, folder: Path, job_id: str) -> Job:
    (folder / job_id).mkdir(exist_ok=True)
    sizes = {name: role.replicas for name, role in spec.roles.items()}
    spec = spec.model_copy(
        update={"queue": "default", "working_dir": spec.working_dir or str(folder)}
    )
    return Job(id=job_id, spec=spec, attempt=1, sizes=sizes, folder=folder / job_id)


class Conformance:
    plugin: ClassVar[Any]
    """The class under test."""
    options: ClassVar[Mapping[str, Any]] = {}
    """Its table in the configuration."""
    patience: ClassVar[float] = 10.0
    """Seconds to wait for something that happens in the background."""
    installed: ClassVar[bool] = True
    """Whether an installed entry point should offer it."""

    @pytest.fixture
    def cluster(self) -> MemoryCluster:
        """A fixture: an empty in-memory cluster."""
        return MemoryCluster()

    @pytest.fixture
    def context(self, tmp_path: Path) -> Iterator[RuntimeContext]:
        """What a host would lend a runtime."""
        with contextlib.closing(Store(tmp_path / "store.db", durable=False)) as store:
            yield RuntimeContext(
                name="tested",
                home_id=store.facts.home_id,
                folder=tmp_path / "runtime",
                plugin_folder=tmp_path / "plugins",
                config_dir=tmp_path,
                queues=StoredQueues(store, time.time, "tester"),
            )

    @pytest.fixture
    def connect(
        self, cluster: MemoryCluster, context: RuntimeContext
    ) -> Callable[[], RuntimeClient]:
        """Gives a new client of one runtime, as a restarted controller would have.

        Override it to test on another runtime than the in-memory one.
        """
        return lambda: cluster.runtime(context)

    @pytest.fixture
    def stop(self) -> Iterator[threading.Event]:
        """For listeners; it is set after the test."""
        stop = threading.Event()
        yield stop
        stop.set()

    def parsed_options(self) -> BaseModel:
        """`options`, validated by the plugin's `options_model`."""
        options: BaseModel = parse_options(self.plugin.options_model, dict(self.options))
        return options

    def test_an_entry_point_offers_it(self) -> None:
        registry = Loader().discover()
        errors = "; ".join(f"{p.name}: {p.error}" for p in registry.plugins if p.error)
        require(
            (self.plugin in registry.classes()) == self.installed,
            f"no installed plugin offers {self.plugin.__name__}: return it from a hook, name that "
            f"module under [project.entry-points.oarlock], and install again. {errors}"
            if self.installed
            else "an installed plugin does offer it; remove `installed = False`",
        )

    def test_discovery_imports_nothing_heavy(self) -> None:
        module = self.plugin.__module__
        command = [
            sys.executable,
            "-c",
            _LIST_IMPORTS,
            module,
            json.dumps(sys.path),
            str(self.installed),
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        require(not result.returncode, f"{module} must be importable by itself:\n{result.stderr}")
        packages = (name.partition(".")[0] for name in json.loads(result.stdout.splitlines()[-1]))
        foreign = Counter(
            name
            for name in packages
            if name not in (*sys.stdlib_module_names, module.partition(".")[0], "pydantic")
            and not name.startswith(("oarlock", "_"))
        )
        require(
            foreign.total() <= _MAX_IMPORTS and not foreign.keys() & _HEAVY,
            f"importing {module} also imports {', '.join(foreign)}, which slows every command; "
            "move those imports into the methods that use them",
        )

    def test_its_options_refuse_unknown_keys_and_have_a_schema(self) -> None:
        for attribute in ("options_model", "job_options_model", "role_options_model"):
            model = getattr(self.plugin, attribute)
            require(
                model.model_config.get("extra") == "forbid",
                f"{attribute} would ignore a misspelt key; derive it from oarlock.Options",
            )
            with must_not_raise(f"{attribute} needs a JSON Schema, for `oarlock schema`"):
                model.model_json_schema()
