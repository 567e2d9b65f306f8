"""The test cluster, as its administrator and as Oarlock's own service account see it."""

import base64
import contextlib
import errno
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from oarlock_kubernetes import KubernetesRuntime
from scratch import ROOT, eventually


def lab_folder():
    if "LAB_KUBECONFIG" not in os.environ:
        pytest.fail("these tests need the cluster: run them with `tox -e cluster`")
    return Path(os.environ["LAB_KUBECONFIG"]).parent


def kubectl(*args, input=None, kubeconfig=None, check=True):
    command = ["kubectl", "--kubeconfig", kubeconfig or lab_folder() / "kubeconfig"]
    command += ["--cache-dir", lab_folder() / "kubectl-cache", *args]
    result = subprocess.run([*map(str, command)], input=input, capture_output=True, text=True)
    assert not (check and result.returncode), result.stderr
    return result.stdout


@contextlib.contextmanager
def installed_crds(project):
    """Those whose files start with `project`."""
    folder = ROOT.parent / "shared/data/crds"
    if not folder.is_dir():
        pytest.skip("the CRDs are other people's files, and are not beside this checkout")
    files = [f"--filename={path}" for path in sorted(folder.glob(f"{project}*.yaml"))]
    kubectl("create", *files)
    # `wait` fails on a CRD that has no conditions yet.
    wait = ["wait", "--for=condition=Established", *files]
    eventually(lambda: kubectl(*wait, check=False).count("condition met") == len(files))
    yield
    kubectl("delete", *files)


@contextlib.contextmanager
def api_server_down():
    pid = int((lab_folder() / "apiserver.pid").read_text())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not _listens(6443))  # even a zombie holds it while its threads exit
    try:
        yield
    finally:
        # It must outlive the test, so it gets none of the test's environment.
        start = ["sh", "-c", 'sh "$0" &', lab_folder() / "start-apiserver"]
        subprocess.run(start, env={"PATH": os.environ["PATH"]}, check=True)
        try:
            eventually(lambda: kubectl("get", "--raw", "/readyz", check=False) == "ok")
        except AssertionError:
            print(Path(os.environ["LAB_LOGS"], "apiserver").read_text()[-3000:])
            raise


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != errno.ECONNREFUSED


class Lab:
    """A namespace of its own, and a runtime `prod` in it with only the shipped permissions."""

    def __init__(self, oarlock, namespace):
        self.oarlock = oarlock
        self.namespace = namespace
        self.image = os.environ["LAB_IMAGE"]
        self.kubeconfig = oarlock.folder.parent / "kubeconfig"
        self._cluster_wide = []
        kubectl("create", "namespace", namespace)
        # On the server, or tests that start together race to create the cluster's roles.
        self.kubectl("apply", "--server-side", "-f", ROOT / "plugins/kubernetes/rbac.yaml")
        # A long chaos round outlasts the default of an hour.
        self.token = self.kubectl("create", "token", "oarlock", "--duration=24h").strip()
        self.write_kubeconfig()
        self.configure()
        eventually(lambda: self.kubectl("get", "configmap", "kube-root-ca.crt", check=False))

    def write_kubeconfig(self, port=6443, user=None, current="lab"):
        # Embedded, as cloud providers and kubeadm write it.
        authority = base64.b64encode((lab_folder() / "pki/apiserver.crt").read_bytes()).decode()
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": authority}
        contexts = {"lab": self.namespace, "elsewhere": "kube-system"}
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": self.token}}],
            "contexts": [
                {"name": name, "context": {"cluster": "lab", "user": "u", "namespace": namespace}}
                for name, namespace in contexts.items()
            ],
            "current-context": current,
        }
        self.kubeconfig.write_text(json.dumps(config))

    def configure(self, more=""):
        self.oarlock.configure(
            f'[runtimes.prod]\ntype = "kubernetes"\nkubeconfig = "{self.kubeconfig}"\n'
            f'image = "{self.image}"\n{more}'
        )

    def kubectl(self, *args, **options):
        return kubectl("-n", self.namespace, *args, **options)

    def get(self, *args):
        found = json.loads(self.kubectl("get", *args, "-o", "json"))
        return found.get("items", found)

    def create(self, kind, name, api_version="v1", *, cluster_wide=False, **keys):
        manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **keys}
        self.kubectl("create", "-f", "-", input=json.dumps(manifest))
        if cluster_wide:
            self._cluster_wide.append((kind, name))

    def define(self, kind, plural, api_version, scope="Namespaced"):
        """A custom resource that accepts anything."""
        group, version = api_version.split("/")
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [served | {"schema": {"openAPIV3Schema": anything}}]
        name, api = f"{plural}.{group}", "apiextensions.k8s.io/v1"
        self.create("CustomResourceDefinition", name, api, spec=spec, cluster_wide=True)
        eventually(lambda: plural in kubectl("get", "--raw", f"/apis/{api_version}", check=False))

    def quota_of_pods(self, name, most, used):
        """One that other people's pods have partly used."""
        self.create("ResourceQuota", name, spec={"hard": {"pods": str(most)}})
        eventually(lambda: self.get("resourcequota", name)["status"].get("used"))
        spec = {"schedulerName": "nobody", "containers": [{"name": "a", "image": self.image}]}
        for number in range(used):
            self.create("Pod", f"other-{number}", spec=spec)

    def grant(self, cluster_role):
        name, account = f"{self.namespace}-{cluster_role}", f"{self.namespace}:oarlock"
        binding = ["clusterrolebinding", name, "--clusterrole", cluster_role]
        kubectl("create", *binding, "--serviceaccount", account)

    def claim(self, name="outputs"):
        """Make a volume claim, and return the folder behind it."""
        folder = self.oarlock.folder.parent / name
        folder.mkdir()
        folder.chmod(0o777)
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": self.namespace}
        volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(folder)}}
        self.create("PersistentVolume", self.namespace, spec=common | volume, cluster_wide=True)
        request = {"resources": {"requests": {"storage": "1Gi"}}}
        self.create("PersistentVolumeClaim", name, spec=common | request)
        return folder

    def connector(self, context):
        """For a conformance suite's `connect`."""
        options = KubernetesRuntime.options_model(kubeconfig=str(self.kubeconfig))
        return lambda: KubernetesRuntime(context, options)

    def submit(self, command, replicas=1, role=None, **keys):
        roles = {"worker": {"command": command, "replicas": replicas, **(role or {})}}
        job = {"roles": roles, "runtime": "prod", "restart_backoff": 0, **keys}
        return self.oarlock.client.submit(job).id

    def wait(self, job):
        return self.oarlock.client.wait(job, timeout=200)

    def says(self, job, words):
        status = self.oarlock.client.status
        try:
            return eventually(lambda: words in (why := status(job).reason) and why)
        except AssertionError:
            raise AssertionError(f"{job} still says {status(job).reason!r}") from None

    def leftovers(self):
        return [
            o["metadata"]["name"]
            for o in self.get("pods,services,configmaps,secrets", "-l", "oarlock/home")
        ]

    def close(self):
        try:
            self.oarlock.close()
            left = self.leftovers()
            assert not left, left
        finally:
            kubectl("delete", "namespace", self.namespace, "--wait=false")
            for kind, name in self._cluster_wide:
                kubectl("delete", kind, name, "--wait=false", "--ignore-not-found")


class Proxy(contextlib.AbstractContextManager):
    """A loopback path to the API server whose open connections can be made to go silent."""

    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._sockets = []
        self._silent = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        self._silent.update(self._sockets)

    def __exit__(self, *_):
        for link in (self._server, *self._sockets):
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
            link.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = self._server.accept()[0], socket.create_connection(("127.0.0.1", 6443))
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and source not in self._silent:
                target.sendall(data)
            if source not in self._silent:
                target.shutdown(socket.SHUT_RDWR)
