"""Which cluster and namespace a runtime means, found as kubectl finds them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock import InputError
from oarlock_kubernetes._options import KubernetesOptions

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class Target:
    """`kubeconfig` is a list of paths, as in $KUBECONFIG, or None inside a cluster."""

    kubeconfig: str | None
    context: str | None
    namespace: str
    server: str


def resolve(options: KubernetesOptions, config_dir: Path) -> Target:
    """Reads files, and nothing else."""
    if options.kubeconfig:
        named = options.kubeconfig.split(os.pathsep)
        paths = [config_dir / os.path.expanduser(path) for path in named]
    else:
        named = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
        paths = [Path(path).expanduser().absolute() for path in named if path]
    found = [] if options.in_cluster else [path for path in paths if path.is_file()]
    chose = options.kubeconfig or options.context or os.environ.get("KUBECONFIG")
    if found:
        target = _from_files(found, options)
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
        namespace = options.namespace or (_ACCOUNT / "namespace").read_text().strip()
    except (KeyError, OSError) as error:
        raise InputError(f"in_cluster needs a pod with a service account; no {error}") from None
    return Target(None, None, namespace, f"https://{f'[{host}]' if ':' in host else host}:{port}")


def _from_files(paths: list[Path], options: KubernetesOptions) -> Target:
    import yaml

    where, current = os.pathsep.join(map(str, paths)), options.context
    contexts: dict[str, Any] = {}
    clusters: dict[str, Any] = {}
    for path in paths:  # the first file to define a thing wins
        try:
            document = yaml.safe_load(path.read_bytes()) or {}
            current = current or document.get("current-context")
            for table, key in ((contexts, "context"), (clusters, "cluster")):
                for entry in document.get(f"{key}s") or ():
                    table.setdefault(entry["name"], dict(entry[key]))
        except OSError as error:
            raise InputError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
            # The parser's own message would quote the file, credentials and all.
            raise InputError(f"{path} is not a valid kubeconfig; try it with kubectl") from None
    if current not in contexts:
        problem = f"has no context {current!r}" if current else "has no current context"
        raise InputError(f"{where} {problem}; set context to one of: {', '.join(contexts)}")
    context = contexts[current]
    server = clusters.get(context.get("cluster"), {}).get("server")
    if not server:
        raise InputError(f"context {current} in {where} names no cluster with a server")
    return Target(
        where, current, options.namespace or context.get("namespace") or "default", server
    )
