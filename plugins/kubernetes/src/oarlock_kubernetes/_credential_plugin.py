"""Runs a kubeconfig's `exec` command, which prints a token or a client certificate."""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping
from typing import IO, Any

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from oarlock_kubernetes._kubeconfig_files import Cluster, Exec, User

_EXTENSION = "client.authentication.k8s.io/exec"
_SECRET = re.compile(r"TOKEN|SECRET|KEY|PASS|CREDENTIAL", re.IGNORECASE)


class PluginError(Exception):
    """Its message is shown in a job's status, so it has nothing that the plugin was to print."""


class Answer(BaseModel):
    token: str | None = Field(default=None, repr=False)
    certificate: str | None = Field(default=None, alias="clientCertificateData")
    key: str | None = Field(default=None, alias="clientKeyData", repr=False)
    expires: AwareDatetime | None = Field(default=None, alias="expirationTimestamp")


class _Output(BaseModel):
    api_version: str = Field(alias="apiVersion")
    status: Answer


def at_terminal() -> bool:
    """Whether someone sees a prompt. A server's requests and its controller are other threads."""
    try:
        return in_foreground() and os.tcgetpgrp(2) == os.getpgrp()
    except OSError:
        return False


def in_foreground() -> bool:
    return threading.current_thread() is threading.main_thread()


class Runner:
    """At a terminal, the plugin may take its time. Elsewhere it is killed after `timeout`."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: subprocess.Popen[bytes] | None = None

    def run(
        self, plugin: Exec, user: User, cluster: Cluster, authority: bytes, env: Mapping[str, str]
    ) -> Answer:
        name, terminal = os.path.basename(plugin.command), at_terminal()
        interactive = terminal and os.isatty(0) and plugin.interactive_mode != "Never"
        if plugin.interactive_mode == "Always" and not interactive:
            raise PluginError(f"{name} needs a terminal")
        spec: dict[str, Any] = {"interactive": interactive}
        if plugin.provide_cluster_info:
            spec["cluster"] = _cluster_info(cluster, authority)
        info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        env = {**env, **{variable.name: variable.value for variable in plugin.env}}
        env["KUBERNETES_EXEC_INFO"] = json.dumps(info, default=str)
        # Not pipes, which a browser or an agent that it starts would hold open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                process = subprocess.Popen(
                    [plugin.command, *plugin.args],
                    stdin=None if interactive else subprocess.DEVNULL,
                    stdout=output,
                    stderr=None if terminal else errors,
                    cwd=user.folder,
                    env=env,
                    start_new_session=not terminal,  # so that it has no terminal to ask on
                )
            except (OSError, ValueError) as error:
                why = f"{getattr(error, 'strerror', error)}. {plugin.install_hint}"
                raise PluginError(f"cannot run {name}: {' '.join(why.split())}") from None
            if problem := self._wait(process, terminal=terminal):
                raise PluginError(f"{name} {problem}{_last_words(errors, env)}")
            output.seek(0)
            return _answer(name, plugin, output.read())

    def close(self) -> None:
        if (process := self._running) and process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def _wait(self, process: "subprocess.Popen[bytes]", *, terminal: bool) -> str:
        self._running = None if terminal else process
        try:
            code = process.wait(None if terminal else self._timeout)
        except subprocess.TimeoutExpired:
            return f"gave no answer in {self._timeout:g} seconds"
        finally:
            self.close()
            process.kill()
            process.wait()
        return f"exited with code {code}" if code else ""


def _cluster_info(cluster: Cluster, authority: bytes) -> dict[str, Any]:
    extensions = {entry.get("name"): entry.get("extension") for entry in cluster.extensions}
    info = cluster.model_dump(
        by_alias=True,
        include={"server", "tls_server_name", "insecure_skip_tls_verify", "proxy_url"},
    )
    info["certificate-authority-data"] = base64.b64encode(authority).decode()
    info["config"] = extensions.get(_EXTENSION)
    return {key: value for key, value in info.items() if value}


def _answer(name: str, plugin: Exec, printed: bytes) -> Answer:
    try:
        output = _Output.model_validate_json(printed)
    except ValidationError:
        raise PluginError(f"{name} did not print an ExecCredential") from None
    answer = output.status
    if output.api_version != plugin.api_version:
        versions = f"{output.api_version}, and the kubeconfig asks for {plugin.api_version}"
        raise PluginError(f"{name} answers in {versions}")
    if bool(answer.certificate) != bool(answer.key) or not (answer.token or answer.key):
        raise PluginError(f"{name} printed neither a token nor a certificate with its key")
    return answer


def _last_words(errors: IO[bytes], env: Mapping[str, str]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - (1 << 16)))
    said = errors.read().decode(errors="replace")
    for name, value in env.items():
        if _SECRET.search(name) and len(value) >= 6:
            said = said.replace(value, f"${name}")
    said = " ".join(re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x1f]", " ", said).split())
    return said and f": {said[-300:]}"
