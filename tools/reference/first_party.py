"""Oarlock's own plugins, whatever else is installed or disabled."""

import tomllib
from functools import partial
from importlib import import_module
from pathlib import Path

from oarlock import PluginInfo
from oarlock._plugins.loader import Loader
from oarlock._plugins.registry import Registry

ROOT = Path(__file__).resolve().parents[2]


def load_plugins() -> Registry:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    loader = Loader()
    for name, module in sorted(project["entry-points"]["oarlock"].items()):
        loader.add(PluginInfo(name=name, distribution="oarlock"), partial(import_module, module))
    for plugin in loader.registry.plugins:
        if plugin.error:
            raise SystemExit(f"the plugin {plugin.name} did not load: {plugin.error}")
    return loader.registry
