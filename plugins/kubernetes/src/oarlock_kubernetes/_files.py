"""How a pod gets its files, and the variables and files that hold the attempt's secret. Pure.

Text that holds the secret goes in the attempt's one Secret, and other files in a ConfigMap. Both
are found by a digest of the text with its placeholder, so equal pods share them.
"""

import hashlib
import json
from collections.abc import Mapping

from oarlock import Job, Manifest, Pod
from oarlock_kubernetes import _names as names

FILES_DIR = "/oarlock/files"
_VOLUME = "oarlock-files"


class PodFiles:
    """`pod` is the given one, with the folder's path filled in."""

    def __init__(self, job: Job, pod: Pod) -> None:
        folder = job.placeholder("files")
        written = (*pod.written_command, *pod.written_env.values(), pod.sitecustomize)
        if pod.mentions(folder) or any(folder in text for text in written):
            pod = pod.fill({folder: FILES_DIR})
        self.pod = pod
        self._attempt = names.attempt_name(job)
        secret = job.placeholder("secret")
        self.public = {name: text for name, text in pod.files.items() if secret not in text}
        self._private = {name: text for name, text in pod.files.items() if secret in text}
        # One that only refers to another as $(NAME) is left for the kubelet to expand.
        self._variables = {
            name: text
            for name, text in {**pod.default_env, **pod.env}.items()
            if secret in pod.written_env.get(name, text)
        }

    @property
    def config_map_name(self) -> str:
        return f"{self._attempt}-files-{_digest(json.dumps(self.public, sort_keys=True))}"

    def secret_data(self) -> dict[str, str]:
        """What it needs in the Secret, by key. The placeholder is still there."""
        texts = (*self._private.values(), *self._variables.values())
        return {_digest(text): text for text in texts}

    def secret_variables(self) -> dict[str, Manifest]:
        """The `secretKeyRef` of each."""
        return {
            name: {"name": self._attempt, "key": _digest(text)}
            for name, text in self._variables.items()
        }

    def patch(self) -> Manifest:
        """Mounts the files in the main container."""
        sources = []
        if self.public:
            items = _items(self.public, by_digest=False)
            sources.append({"configMap": {"name": self.config_map_name, "items": items}})
        if self._private:
            items = _items(self._private, by_digest=True)
            sources.append({"secret": {"name": self._attempt, "items": items}})
        mount = {"name": _VOLUME, "mountPath": FILES_DIR}
        spec = {
            "volumes": [{"name": _VOLUME, "projected": {"sources": sources}}],
            "containers": [{"name": names.MAIN, "volumeMounts": [mount]}],
        }
        return {"spec": spec}


def _items(files: Mapping[str, str], *, by_digest: bool) -> list[Manifest]:
    # Root owns them and the image's user is unknown, so any user of the container may read them.
    return [
        {
            "key": _digest(text) if by_digest else name,
            "path": name,
            "mode": 0o555 if text.startswith("#!") else 0o444,
        }
        for name, text in files.items()
    ]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
