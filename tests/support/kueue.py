"""Kueue in tests: its real manager, and a stand-in for its webhook where there is none."""

import base64
import contextlib
import json
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lab import installed_crds, kubectl, lab_folder
from scratch import eventually

API = "kueue.x-k8s.io/v1beta2"
KUEUE = 'gang_scheduler = "kueue"\n'
GROUP = "kueue.x-k8s.io/pod-group-name"
FINALIZER = "kueue.x-k8s.io/managed"
GATE = {"name": "kueue.x-k8s.io/admission"}
_WEBHOOK_PORT = 19443
# The manager does not start until it can list these too.
_OTHER_KINDS = {
    "AdmissionCheck": "admissionchecks",
    "Cohort": "cohorts",
    "MultiKueueCluster": "multikueueclusters",
    "MultiKueueConfig": "multikueueconfigs",
    "ProvisioningRequestConfig": "provisioningrequestconfigs",
    "Topology": "topologies",
    "WorkloadPriorityClass": "workloadpriorityclasses",
}


def _certificate(folder):
    folder.mkdir(parents=True)
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=kueue"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


def _register(lab, certificates, port, verb, operations):
    """Kueue's pod webhook, for the lab's namespace alone."""
    webhook = {
        "name": f"{verb}.kueue.x-k8s.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "clientConfig": {
            "url": f"https://127.0.0.1:{port}/{verb}--v1-pod",
            "caBundle": base64.b64encode((certificates / "tls.crt").read_bytes()).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
            | {"operations": operations}
        ],
    }
    kind, api = f"{verb[:-1].title()}ingWebhookConfiguration", "admissionregistration.k8s.io/v1"
    lab.create(kind, lab.namespace, api, webhooks=[webhook], cluster_wide=True)


def _wait_until_gated(lab, gave_up=lambda: False):
    probe = ["run", "probe", "--image=none", "--labels=kueue.x-k8s.io/queue-name=any"]
    probe += ["--dry-run=server", "--output=json"]
    eventually(lambda: gave_up() or GATE["name"] in lab.kubectl(*probe, check=False), 120)
    assert not gave_up()


@contextlib.contextmanager
def defined(lab, api, kinds, scope="Namespaced"):
    """As `Lab.define`, and they have gone afterwards, so that the next test can define them."""
    for kind, plural in kinds.items():
        lab.define(kind, plural, api, scope)
    try:
        yield
    finally:
        try:
            lab.oarlock.close()  # its jobs need them to end
        finally:
            kubectl("delete", "crd", *(f"{name}.{api.split('/')[0]}" for name in kinds.values()))


class _Gate(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = {"uid": review["request"]["uid"], "allowed": True}
        if "kueue.x-k8s.io/queue-name" in review["request"]["object"]["metadata"]["labels"]:
            changes = {"/metadata/finalizers": [FINALIZER], "/spec/schedulingGates": [GATE]}
            patch = json.dumps([{"op": "add", "path": k, "value": v} for k, v in changes.items()])
            response |= {
                "patchType": "JSONPatch",
                "patch": base64.b64encode(patch.encode()).decode(),
            }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"request": None, "response": response}).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gating_pods(lab):
    """Gives queued pods Kueue's gate and finalizer. Nothing takes them off again."""
    certificates = _certificate(lab.oarlock.folder.parent / "certificates")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "tls.crt", certificates / "tls.key")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Gate) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            _register(lab, certificates, server.server_port, "mutate", ["CREATE"])
            _wait_until_gated(lab)
            yield
        finally:
            server.shutdown()


@contextlib.contextmanager
def kueue_crds():
    """Kueue's own, for its manager. Skips the test unless OARLOCK_TEST_KUEUE names one."""
    if not os.environ.get("OARLOCK_TEST_KUEUE"):
        pytest.skip("set OARLOCK_TEST_KUEUE to a Kueue manager binary")
    with installed_crds("kueue-"):
        yield


@contextlib.contextmanager
def running_manager(lab):
    """The real manager's process, once it handles the lab's pods."""
    folder = lab.oarlock.folder.parent / "kueue"
    certificates = _certificate(folder / "etc/kueue/metrics/certs")
    settings = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "namespace": "kube-system",
        "health": {"healthProbeBindAddress": "0"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": _WEBHOOK_PORT, "certDir": str(certificates)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "featureGates": {"VisibilityOnDemand": False},
    }
    (folder / "settings").write_text(json.dumps(settings))
    # It insists on a certificate under /etc, so it gets an /etc of its own.
    command = ["unshare", "--mount", "sh", "-c", 'mount --bind etc /etc && exec "$@"', "sh"]
    command += [os.path.abspath(os.environ["OARLOCK_TEST_KUEUE"]), "--config=settings"]
    env = {"PATH": os.environ["PATH"], "KUBECONFIG": lab_folder() / "kubeconfig"}
    env |= {"HOME": folder, "USER": "kueue"}
    path = Path(os.environ["LAB_LOGS"], "kueue")
    with (
        defined(lab, API, _OTHER_KINDS, "Cluster"),
        path.open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            _register(lab, certificates, _WEBHOOK_PORT, "mutate", ["CREATE"])
            _register(lab, certificates, _WEBHOOK_PORT, "validate", ["CREATE", "UPDATE"])
            _wait_until_gated(lab, lambda: process.poll() is not None)
            yield process
        finally:
            process.kill()
            print(path.read_text()[-5000:])  # pytest shows it on a failure
