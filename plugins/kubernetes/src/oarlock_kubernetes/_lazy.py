"""The working modules, each imported on first use.

Every command that loads plugins imports the runtime's class, and most never use a cluster.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import oarlock_kubernetes._admission as admission
    import oarlock_kubernetes._api as api
    import oarlock_kubernetes._checks as checks
    import oarlock_kubernetes._dry_runs as dry_runs
    import oarlock_kubernetes._entering as entering
    import oarlock_kubernetes._exec as exec
    import oarlock_kubernetes._followers as followers
    import oarlock_kubernetes._informer as informer
    import oarlock_kubernetes._inside_scripts as inside_scripts
    import oarlock_kubernetes._kubeconfig as kubeconfig
    import oarlock_kubernetes._launch as launch
    import oarlock_kubernetes._logs as logs
    import oarlock_kubernetes._manifests as manifests
    import oarlock_kubernetes._nodes as nodes
    import oarlock_kubernetes._operated as operated
    import oarlock_kubernetes._output_pods as output_pods
    import oarlock_kubernetes._outputs as outputs
    import oarlock_kubernetes._ports as ports
    import oarlock_kubernetes._readers as readers
    import oarlock_kubernetes._reading as reading
    import oarlock_kubernetes._records as records
    import oarlock_kubernetes._replicas as replicas
    import oarlock_kubernetes._services as services
    import oarlock_kubernetes._transfers as transfers
    import oarlock_kubernetes._watches as watches

__all__ = [
    "admission",
    "api",
    "checks",
    "dry_runs",
    "entering",
    "exec",
    "followers",
    "informer",
    "inside_scripts",
    "kubeconfig",
    "launch",
    "logs",
    "manifests",
    "nodes",
    "operated",
    "output_pods",
    "outputs",
    "ports",
    "readers",
    "reading",
    "records",
    "replicas",
    "services",
    "transfers",
    "watches",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = module = importlib.import_module(f"oarlock_kubernetes._{name}")
        return module
