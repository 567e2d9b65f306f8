"""Which cluster and namespace a runtime means, found as kubectl finds them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock import InputError
from oarlock_kubernetes import _shells
from oarlock_kubernetes._kubeconfig_files import ACCOUNT, Kubeconfig
from oarlock_kubernetes._options import KubernetesOptions


@dataclass(frozen=True)
class Target:
    """`kubeconfig` is a list of paths, as in $KUBECONFIG, or None inside a cluster.

    `shell` names the submitter's environment, if a credential plugin needs it. It is in `shells`.
    """

    kubeconfig: str | None
    context: str | None
    namespace: str
    server: str
    shell: str = ""
    shells: Path | None = None

    def as_options(self, shell: str) -> dict[str, Any]:
        """The shell goes among the paths, where an older Oarlock skips it as a missing file."""
        paths = f"{self.kubeconfig}{os.pathsep}{shell}" if shell else self.kubeconfig
        where = {"context": self.context, "namespace": self.namespace, "server": self.server}
        return {"kubeconfig": paths, **where, "in_cluster": paths is None}


def resolve(options: KubernetesOptions, config_dir: Path) -> Target:
    """Reads files, and nothing else."""
    shell = ""
    if options.kubeconfig:
        named = options.kubeconfig.split(os.pathsep)
        shell = named.pop() if _shells.NAME.fullmatch(named[-1]) else ""
        paths = [config_dir / os.path.expanduser(path) for path in named]
    else:
        named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        paths = [Path(path).expanduser().absolute() for path in named if path]
    found = [] if options.in_cluster else [path for path in paths if path.is_file()]
    chose = options.kubeconfig or options.context or os.environ.get("KUBECONFIG")
    if found:
        target = _from_files(found, options, shell)
    elif options.in_cluster or (not chose and "KUBERNETES_SERVICE_HOST" in os.environ):
        target = _from_pod(options)
    else:
        raise InputError(
            f"there is no kubeconfig at {os.pathsep.join(map(str, paths))}; "
            "set the runtime's kubeconfig, or $KUBECONFIG"
        )
    if options.server and options.server != target.server:
        raise InputError(
            f"context {target.context} now leads to {target.server}, not to {options.server}; "
            f"restore it in {target.kubeconfig}"
        )
    return target


def _from_pod(options: KubernetesOptions) -> Target:
    try:
        host, port = (os.environ[f"KUBERNETES_SERVICE_{key}"] for key in ("HOST", "PORT"))
        namespace = options.namespace or (ACCOUNT / "namespace").read_text().strip()
    except (KeyError, OSError) as error:
        raise InputError(f"in_cluster needs a pod with a service account; no {error}") from None
    return Target(None, None, namespace, f"https://{f'[{host}]' if ':' in host else host}:{port}")


def _from_files(paths: list[Path], options: KubernetesOptions, shell: str) -> Target:
    files = Kubeconfig(paths)
    name = options.context or files.current
    context, cluster, _ = files.select(name)
    namespace = options.namespace or context.namespace or "default"
    return Target(files.where, name, namespace, cluster.server, shell)
