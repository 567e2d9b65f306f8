"""Checks a job against a token, as a server would."""

from functools import cache

from oarlock._plugins.loader import Loader
from oarlock_server import _grants
from oarlock_server._options import ServerOptions


@cache
def plugin_classes():
    return [*Loader().discover().classes()]


def check_job(token, spec, runtime_type, private_claims=()):
    submitter = _grants.Submitter(token, runtime_type, ServerOptions(private_claims=private_claims))
    _grants.check_job(submitter, spec, plugin_classes())
