"""What kubeconfig files say, merged as kubectl merges them. No error quotes a credential."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from oarlock import InputError

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_HeaderText = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]*$")]


class _Entry(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        return {key: value for key, value in table.items() if value not in (None, "")}


class Context(_Entry):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class Cluster(_Entry):
    """`folder`, here and for a user, is that of its file, and the base of relative paths."""

    folder: Path = Path()
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: list[dict[str, Any]] = []


class Variable(_Entry):
    name: str
    value: str = ""


class Exec(_Entry):
    command: str
    args: list[str] = []
    env: list[Variable] = []
    api_version: str = Field(alias="apiVersion")
    install_hint: str = Field(default="", alias="installHint")
    provide_cluster_info: bool = Field(default=False, alias="provideClusterInfo")
    interactive_mode: Literal["Never", "IfAvailable", "Always"] = Field(
        default="IfAvailable", alias="interactiveMode"
    )


class User(_Entry):
    folder: Path = Path()
    token: str = ""
    token_file: str = Field(default="", alias="tokenFile")
    username: str = ""
    password: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    auth_provider: dict[str, Any] = {}
    exec: Exec | None = None
    as_user: _HeaderText = Field(default="", alias="as")
    as_uid: _HeaderText = ""
    as_groups: list[_HeaderText] = []
    as_user_extra: dict[str, list[_HeaderText]] = {}

    @property
    def plugin(self) -> Exec | None:
        """Credentials in the file come first."""
        certificate = self.client_certificate or self.client_certificate_data
        return None if self.token or self.token_file or self.username or certificate else self.exec


_Model = TypeVar("_Model", bound=_Entry)


class Kubeconfig:
    """The first file to define a thing wins. Only the entries that are used have to be valid."""

    def __init__(self, paths: Iterable[Path]) -> None:
        paths = [*paths]
        self.where = os.pathsep.join(map(str, paths))
        self.current = ""
        self._entries: dict[tuple[str, str], tuple[Path, dict[str, Any]]] = {}
        for path in paths:
            try:
                self._add(path, _parse(path.read_bytes()) or {})
            except OSError as error:
                raise InputError(f"cannot read the kubeconfig {path}: {error.strerror}") from None
            except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
                # The parser's own message would quote the file, credentials and all.
                raise InputError(f"{path} is not a valid kubeconfig; try it with kubectl") from None

    def select(self, name: str | None) -> tuple[Context, Cluster, User]:
        names = [known for kind, known in self._entries if kind == "context"]
        if not name or name not in names:
            problem = f"has no context {name!r}" if name else "has no current context"
            fix = f"; set context to one of: {', '.join(names)}" if names else ", and no other"
            raise InputError(f"{self.where} {problem}{fix}")
        context = self._entry(Context, name)
        cluster, user = self._entry(Cluster, context.cluster), self._entry(User, context.user)
        if not cluster.server:
            raise InputError(f"context {name} in {self.where} names no cluster with a server")
        if not cluster.server.lower().startswith(("https://", "http://")):
            problem = f"the server of cluster {context.cluster} must start with https://"
            raise InputError(f"{self.where}: {problem}")
        if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
            problem = f"user {context.user} has as-uid, as-groups or as-user-extra without `as`"
            raise InputError(f"{self.where}: {problem}; name the user to impersonate")
        return context, cluster, user

    def _add(self, path: Path, document: dict[str, Any]) -> None:
        self.current = self.current or str(document.get("current-context") or "")
        for kind in ("context", "cluster", "user"):
            for entry in document.get(f"{kind}s") or ():
                table = dict(entry.get(kind) or {})
                self._entries.setdefault((kind, str(entry["name"])), (path, table))

    def _entry(self, model: type[_Model], name: str) -> _Model:
        kind = model.__name__.lower()
        path, table = self._entries.get((kind, name), (Path(), {}))
        try:
            return model.model_validate(table | {"folder": path.parent})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(f"{path}: {key} of {kind} {name}: {first['msg'].lower()}") from None


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)  # which may be indented with tabs, unlike YAML
    except ValueError:
        return yaml.safe_load(data)
