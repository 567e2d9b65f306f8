"""JSON Schemas of the job file and the configuration, with the installed plugins' options."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from oarlock._contracts.plugin import Plugin
from oarlock._host.config import Config, RuntimeConfig
from oarlock._model.errors import OarlockError, describe
from oarlock._model.options import Options
from oarlock._model.spec import JobSpec, RoleSpec
from oarlock._plugins.registry import Registry

_Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_MODE: JsonSchemaMode = "validation"


def job_schema(registry: Registry) -> _Schema:
    by_level: dict[type[BaseModel], dict[str, type[BaseModel]]] = {
        JobSpec: _models(registry.classes(), "job_options_model"),
        RoleSpec: _models(registry.classes(), "role_options_model"),
    }
    tables = [sweeper.table_model for sweeper in registry.sweepers.values()][:1]
    options = (model for table in by_level.values() for model in table.values())
    parts = _Parts([*by_level, *options, *tables])
    for level, models in by_level.items():
        parts.of(level)["properties"]["options"] = parts.table(models)
    job = parts.of(JobSpec)
    job["properties"]["framework"]["enum"] = sorted(
        {cls.framework for cls in registry.jobs.values()}
    )
    for table in tables:
        job["properties"]["sweep"] = {"anyOf": [parts.of(table), {"type": "null"}]}
    job["patternProperties"] = {r"^x-|^\$schema$": {}}
    return parts.document(JobSpec)


def config_schema(registry: Registry) -> _Schema:
    runtimes = _models(registry.runtimes.values(), "options_model")
    policies = _models(registry.policies.values(), "options_model")
    configured_apart = {*registry.runtimes.values(), *registry.policies.values()}
    others = _models((c for c in registry.classes() if c not in configured_apart), "options_model")
    parts = _Parts(
        [Config, RuntimeConfig, *runtimes.values(), *policies.values(), *others.values()]
    )
    common = parts.of(RuntimeConfig)["properties"]
    common["gang_scheduler"] = {"enum": sorted(registry.gang_schedulers)}
    common["queue_plugin"] = {"enum": sorted({cls.name for cls in registry.queues.values()})}

    def runtime(name: str) -> _Schema:
        own = parts.of(runtimes[name])
        keys = {**own.get("properties", {}), **common, "type": {"const": name}}
        return {**own, "properties": keys, "required": ["type", *own.get("required", ())]}

    any_runtime = {"anyOf": [runtime(name) for name in runtimes]}
    # `local` alone may leave out its type.
    local = [{**runtime("local"), "required": []}] if "local" in runtimes else []
    parts.of(Config)["properties"] |= {
        "runtimes": {
            "type": "object",
            "properties": {"local": {"anyOf": [*local, any_runtime]}},
            "additionalProperties": any_runtime,
        },
        "policies": parts.table(policies),
        "options": parts.table(others),
    }
    return parts.document(Config)


def _models(classes: Iterable[type[Plugin]], attribute: str) -> dict[str, type[BaseModel]]:
    """By name. Of classes that share one, that with options wins."""
    models: dict[str, type[BaseModel]] = {}
    for cls in classes:
        model = getattr(cls, attribute)
        try:
            model.model_json_schema()
        except Exception as error:
            raise OarlockError(
                f"the {attribute} of {cls.name} has no schema: {describe(error)}"
            ) from None
        if model is not Options or cls.name not in models:
            models[cls.name] = model
    return models


def _with_bounds(value: Any) -> Any:
    """On a field that has a validator, pydantic leaves bounds under its own names."""
    if isinstance(value, list):
        return [_with_bounds(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        _BOUNDS.get(key, key) if isinstance(item, int | float) else key: _with_bounds(item)
        for key, item in value.items()
    }


class _Parts:
    """Schemas that share one set of definitions, so that plugins' model names cannot clash."""

    def __init__(self, models: Iterable[type[BaseModel]]) -> None:
        self._references, whole = models_json_schema([(m, _MODE) for m in dict.fromkeys(models)])
        self._definitions: _Schema = _with_bounds(whole["$defs"])

    def of(self, model: type[BaseModel]) -> _Schema:
        name = self._references[model, _MODE]["$ref"].rpartition("/")[2]
        definition: _Schema = self._definitions[name]
        return definition

    def table(self, models: Mapping[str, type[BaseModel]]) -> _Schema:
        keys = {name: self._references[model, _MODE] for name, model in models.items()}
        return {"type": "object", "properties": keys, "additionalProperties": False}

    def document(self, root: type[BaseModel]) -> _Schema:
        dialect = "https://json-schema.org/draft/2020-12/schema"
        return {"$schema": dialect, **self.of(root), "$defs": self._definitions}
