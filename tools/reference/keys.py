"""The pages of the job file's keys and the configuration's."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, get_origin

from pydantic import BaseModel

from oarlock import JobSpec, Options
from oarlock._contracts.plugin import Plugin
from oarlock._host.config import Config
from oarlock._plugins.registry import Registry
from tools.reference import values
from tools.reference.markdown import Page, link

VALUES = """
    A key with no default is unset or empty, unless its meaning says otherwise. A *duration* is a
    number of seconds, or text such as `"90s"` or `"1h30m"`. A *size* is a number of bytes, or text
    such as `"100Mi"` or `"4G"`. *Resources* are a table such as
    `{ cpu = 2, memory = "4Gi", gpu = 1 }`. [Concepts](../concepts.md) explains the other words.
"""
JOB_FILE = """
    This page lists every key of a job file, with the options of Oarlock's own plugins.
    [The job file](../job-file.md) has examples, and explains what the keys do.
    `oarlock validate FILE` checks a file, and `oarlock schema job` prints a schema for editors.
"""
CONFIGURATION = """
    This page lists every key of the configuration, with the options of Oarlock's own plugins.
    Oarlock needs no configuration to run. [Configuration](../configuration.md) says where the file
    is, and has examples.
"""


def job_file_page(registry: Registry) -> Page:
    tables = _Tables(Page("Job file reference", JOB_FILE + VALUES))
    tables.add("Top-level keys", "", JobSpec)
    for sweeper in registry.sweepers.values():
        tables.add("`[sweep]`", "sweep", sweeper.table_model)
    for prefix, attribute in (("", "job_options_model"), ("roles.NAME.", "role_options_model")):
        for name, model in _models(registry.classes(), attribute):
            tables.add(f"`[{prefix}options.{name}]`", f"{prefix}options.{name}", model)
    return tables.page


def configuration_page(registry: Registry) -> Page:
    tables = _Tables(Page("Configuration reference", CONFIGURATION + VALUES))
    tables.add("Top-level keys", "", Config)
    runtimes, policies = [*registry.runtimes.values()], [*registry.policies.values()]
    for name, model in _models(runtimes, "options_model"):
        tables.add(f"Runtimes of type `{name}`", "runtimes.NAME", model)
    for name, model in _models(policies, "options_model"):
        tables.add(f"`[policies.{name}]`", f"policies.{name}", model)
    others = [cls for cls in registry.classes() if cls not in (*runtimes, *policies)]
    for name, model in _models(others, "options_model"):
        tables.add(f"`[options.{name}]`", f"options.{name}", model)
    return tables.page


def _models(classes: Iterable[type[Plugin]], attribute: str) -> list[tuple[str, type[BaseModel]]]:
    found = {
        cls.name: model for cls in classes if (model := getattr(cls, attribute)) is not Options
    }
    return sorted(found.items())


def _annotations(model: type[BaseModel]) -> Iterator[tuple[str, Any]]:
    for name, field in model.model_fields.items():
        yield name, Annotated[field.annotation, field]


class _Tables:
    """Writes a section for each table, and lists the keys of a model only once."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self._headings: dict[type[BaseModel], str] = {}

    def add(self, heading: str, path: str, model: type[BaseModel], level: int = 2) -> None:
        self.page.heading(level, heading)
        self._headings.setdefault(model, heading)
        self.page.add(self.page.described(f"The model {model.__name__}", model.__doc__))
        rows, inner = [], []
        for name, annotation in _annotations(model):
            field = model.model_fields[name]
            key = field.alias or name
            meaning = self.page.described(f"`{key}` of {model.__name__}", field.description)
            for part in values.models_in(annotation):
                if part not in self._headings:
                    where = f"{path}.{key}".lstrip(".")
                    where += ".NAME" if get_origin(field.annotation) is dict else ""
                    is_list = get_origin(field.annotation) is tuple
                    self._headings[part] = f"`[[{where}]]`" if is_list else f"`[{where}]`"
                    inner.append((where, part))
                meaning += f" See {link(self._headings[part])}."
            default = values.default(annotation, field)
            rows.append((f"`{key}`", values.kind(annotation), default, meaning))
        self.page.table(("Key", "Value", "Default", "Meaning"), rows)
        for where, part in inner:
            self.add(self._headings[part], where, part, 3 if path else 2)
