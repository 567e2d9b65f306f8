"""What administrators put in a namespace, and an image that does not run as root."""

import base64
import contextlib
import hashlib
import io
import json
import re
import ssl
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scratch import eventually

IMAGE_USER = 4321


def try_pod(lab, **keys):
    """What the server says to a plain pod, or else the pod as it would be stored."""
    spec = {"containers": [{"name": "c", "image": "none"}], **keys}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": spec}
    try:
        return lab.kubectl("create", "--dry-run=server", "-ojson", "-f-", input=json.dumps(pod))
    except AssertionError as error:
        return str(error)


def enforce(lab, level):
    label = f"pod-security.kubernetes.io/enforce={level}"
    lab.kubectl("label", "--overwrite", "namespace", lab.namespace, label)
    eventually(lambda: f'PodSecurity "{level}' in try_pod(lab, hostPID=True))


def limit_range(lab, *items):
    lab.create("LimitRange", "range", spec={"limits": [{"type": "Container", **i} for i in items]})
    eventually(lambda: re.search("limit-ranger|per Container|per Pod", try_pod(lab)))


def quota(lab, hard, name="team", **keys):
    lab.create("ResourceQuota", name, spec={"hard": hard, **keys})
    eventually(lambda: lab.get("resourcequota", name)["status"].get("used", {}).keys() >= {*hard})


def quotas_readable(lab, readable):
    """Whatever the shipped Role says."""
    rules = [
        r for r in lab.get("role", "oarlock")["rules"] if "resourcequotas" not in r["resources"]
    ]
    rules += [{"apiGroups": [""], "resources": ["resourcequotas"], "verbs": ["list"]}] * readable
    _set_rules(lab, rules, "list", "resourcequotas", readable)


def services_watchable(lab, watchable):
    rules = lab.get("role", "oarlock")["rules"]
    for rule in rules:
        if rule["resources"] == ["services"]:
            rule["verbs"] = ["create", "get", "delete", *["list", "watch"] * watchable]
    _set_rules(lab, rules, "watch", "services", watchable)


def _set_rules(lab, rules, verb, resource, allowed):
    lab.kubectl("patch", "role", "oarlock", "--type=merge", "-p", json.dumps({"rules": rules}))
    ask = ("auth", "can-i", verb, resource)
    answer = "yes" if allowed else "no"
    eventually(lambda: lab.kubectl(*ask, kubeconfig=lab.kubeconfig, check=False).strip() == answer)


def non_root_image(lab):
    """Its name. It is empty, as the lab mounts programs, and only on the node `lab`."""

    def archive(entries):
        with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
            for name, data in entries.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        return out.getvalue()

    name, layer = "lab.local/non-root:1", archive({"empty": b""})
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"User": str(IMAGE_USER), "Env": ["PATH=/usr/bin", "NVIDIA_VISIBLE_DEVICES=all"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    listing = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    tables = {"config.json": config, "manifest.json": listing}
    image = archive({"layer.tar": layer, **{k: json.dumps(v).encode() for k, v in tables.items()}})
    command = ["ctr", "-n", "k8s.io", "images", "import", "-"]
    subprocess.run(command, input=image, check=True, capture_output=True)
    lab.configure('pods.node_selector = { "kubernetes.io/hostname" = "lab" }')
    return name


@contextlib.contextmanager
def webhook(lab, judge):
    """A mutating webhook for the lab's pods. Yields the requests that it has had.

    `judge` gets a pod, and returns a message to refuse it, or else values to add by their paths.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(request := review.pop("request"))
            verdict = judge(request["object"])
            response = {"uid": request["uid"], "allowed": not isinstance(verdict, str)}
            if isinstance(verdict, str):
                response["status"] = {"message": verdict}
            elif verdict:
                patch = json.dumps(
                    [{"op": "add", "path": k, "value": v} for k, v in verdict.items()]
                )
                response["patchType"] = "JSONPatch"
                response["patch"] = base64.b64encode(patch.encode()).decode()
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": response}).encode())

    key, certificate = (lab.oarlock.folder.parent / name for name in ("hook.key", "hook.crt"))
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=hook"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
        hook = {
            "name": "policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port}/",
                "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
            },
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": lab.namespace}},
            "rules": [rule | {"operations": ["CREATE"]}],
        }
        kind, api = "MutatingWebhookConfiguration", "admissionregistration.k8s.io/v1"
        try:
            lab.create(kind, lab.namespace, api, webhooks=[hook], cluster_wide=True)
            eventually(lambda: try_pod(lab) and seen)
            seen.clear()
            yield seen
        finally:
            server.shutdown()
