"""Runs a plugin's verb so that it behaves here as it would on a server."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from oarlock._client.connection import Connection
from oarlock._contracts.verb import VerbContext
from oarlock._model.errors import OarlockError, describe
from oarlock._model.options import parse_options
from oarlock._model.text import plain

_log = logging.getLogger(__name__)


def run_verb(connection: Connection, client: Any, name: str, arguments: Mapping[str, Any]) -> Any:
    host = connection.tended_host()
    if not (verb := host.registry.verbs.get(name)):
        raise host.registry.missing("verb", name, [*host.registry.verbs], "")
    parsed = parse_options(verb.arguments_model, _as_json(arguments))
    context = VerbContext(client=client, user=host.actor, folder=host.home.plugins, _host=host)
    try:
        return _as_json(verb(host.plugins.options_of(verb)).run(context, parsed))
    except OarlockError:
        raise
    except (Exception, SystemExit) as error:
        _log.debug("the verb %s failed", name, exc_info=True)
        raise OarlockError(f"the verb {name} failed: {describe(error)}") from error


def _as_json(value: object) -> Any:
    return json.loads(json.dumps(plain(value), default=str))
