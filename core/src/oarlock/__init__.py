"""Oarlock runs distributed training jobs. This module is its whole public API.

Names load on first use, so that a surplus controller or a plugin pays only for what it needs.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oarlock._cli.job_flags import JobFlags as JobFlags
    from oarlock._cli.output import print_json as print_json
    from oarlock._cli.output import print_table as print_table
    from oarlock._client.administration import Administration as Administration
    from oarlock._client.backend import Backend as Backend
    from oarlock._client.client import Client as Client
    from oarlock._client.hosting import Hosting as Hosting
    from oarlock._client.remote import JobBundle as JobBundle
    from oarlock._client.remote import RemoteClient as RemoteClient
    from oarlock._contracts.gang import Gang as Gang
    from oarlock._contracts.gang import GangScheduler as GangScheduler
    from oarlock._contracts.guarded_policy import GuardedPolicy as GuardedPolicy
    from oarlock._contracts.inspector import Inspector as Inspector
    from oarlock._contracts.job import JobInterface as JobInterface
    from oarlock._contracts.observer import JobEvent as JobEvent
    from oarlock._contracts.observer import Observer as Observer
    from oarlock._contracts.observer import ObserverContext as ObserverContext
    from oarlock._contracts.plugin import Check as Check
    from oarlock._contracts.plugin import Listener as Listener
    from oarlock._contracts.plugin import ListenerType as ListenerType
    from oarlock._contracts.plugin import Submitter as Submitter
    from oarlock._contracts.pod_process import PodProcess as PodProcess
    from oarlock._contracts.policy import JobView as JobView
    from oarlock._contracts.policy import Policy as Policy
    from oarlock._contracts.policy import Refusal as Refusal
    from oarlock._contracts.policy import Session as Session
    from oarlock._contracts.policy import TaskView as TaskView
    from oarlock._contracts.queue import QueueInterface as QueueInterface
    from oarlock._contracts.reader import JobReader as JobReader
    from oarlock._contracts.reader import ReaderContext as ReaderContext
    from oarlock._contracts.remote import Remote as Remote
    from oarlock._contracts.replicated import ReplicatedJob as ReplicatedJob
    from oarlock._contracts.roles import Role as Role
    from oarlock._contracts.runtime import JobType as JobType
    from oarlock._contracts.runtime import Manifest as Manifest
    from oarlock._contracts.runtime import RuntimeClient as RuntimeClient
    from oarlock._contracts.runtime import RuntimeContext as RuntimeContext
    from oarlock._contracts.sweeper import Sweeper as Sweeper
    from oarlock._contracts.sweeper import SweepPlan as SweepPlan
    from oarlock._contracts.verb import Verb as Verb
    from oarlock._contracts.verb import VerbContext as VerbContext
    from oarlock._files.documents import Source as Source
    from oarlock._files.listing import FileEntry as FileEntry
    from oarlock._files.listing import list_folder as list_folder
    from oarlock._files.logs import LogFile as LogFile
    from oarlock._files.screen import shown_lines as shown_lines
    from oarlock._files.streams import pack_files as pack_files
    from oarlock._files.streams import unpack_files as unpack_files
    from oarlock._host.store.plugin_store import PluginStore as PluginStore
    from oarlock._host.store.plugin_store import Table as Table
    from oarlock._model.attempt import AttemptStatus as AttemptStatus
    from oarlock._model.attempt import Dependency as Dependency
    from oarlock._model.attempt import Failure as Failure
    from oarlock._model.attempt import Job as Job
    from oarlock._model.attempt import RestartPlan as RestartPlan
    from oarlock._model.attempt import RetryBudget as RetryBudget
    from oarlock._model.errors import InputError as InputError
    from oarlock._model.errors import NotFoundError as NotFoundError
    from oarlock._model.errors import OarlockError as OarlockError
    from oarlock._model.errors import UnavailableError as UnavailableError
    from oarlock._model.info import AttemptInfo as AttemptInfo
    from oarlock._model.info import JobInfo as JobInfo
    from oarlock._model.info import Usage as Usage
    from oarlock._model.job import Event as Event
    from oarlock._model.job import FrameworkVersion as FrameworkVersion
    from oarlock._model.job import JobStatus as JobStatus
    from oarlock._model.job import ReplicaState as ReplicaState
    from oarlock._model.log import LogChunk as LogChunk
    from oarlock._model.log import LogPage as LogPage
    from oarlock._model.log import LogRequest as LogRequest
    from oarlock._model.options import Duration as Duration
    from oarlock._model.options import Integer as Integer
    from oarlock._model.options import Options as Options
    from oarlock._model.options import Size as Size
    from oarlock._model.options import Text as Text
    from oarlock._model.pod import Address as Address
    from oarlock._model.pod import Endpoint as Endpoint
    from oarlock._model.pod import Peers as Peers
    from oarlock._model.pod import Pod as Pod
    from oarlock._model.pod import Replica as Replica
    from oarlock._model.queue import NodeQuota as NodeQuota
    from oarlock._model.queue import QueueInfo as QueueInfo
    from oarlock._model.queue import QueueState as QueueState
    from oarlock._model.queue import QuotaSummary as QuotaSummary
    from oarlock._model.resources import Resources as Resources
    from oarlock._model.spec import JobSpec as JobSpec
    from oarlock._model.spec import RoleSpec as RoleSpec
    from oarlock._model.sweep import Point as Point
    from oarlock._model.sweep import SweepInfo as SweepInfo
    from oarlock._plugins.hookspecs import hookimpl as hookimpl
    from oarlock._plugins.registry import PluginInfo as PluginInfo
    from oarlock._supervisor.supervisor import ReplicaSupervisor as ReplicaSupervisor

_EXPORTS = {
    "_cli.job_flags": "JobFlags",
    "_cli.output": "print_json print_table",
    "_client.administration": "Administration",
    "_client.backend": "Backend",
    "_client.client": "Client",
    "_client.hosting": "Hosting",
    "_client.remote": "JobBundle RemoteClient",
    "_contracts.gang": "Gang GangScheduler",
    "_contracts.guarded_policy": "GuardedPolicy",
    "_contracts.inspector": "Inspector",
    "_contracts.job": "JobInterface",
    "_contracts.observer": "JobEvent Observer ObserverContext",
    "_contracts.plugin": "Check Listener ListenerType Submitter",
    "_contracts.pod_process": "PodProcess",
    "_contracts.policy": "JobView Policy Refusal Session TaskView",
    "_contracts.queue": "QueueInterface",
    "_contracts.reader": "JobReader ReaderContext",
    "_contracts.remote": "Remote",
    "_contracts.replicated": "ReplicatedJob",
    "_contracts.roles": "Role",
    "_contracts.runtime": "JobType Manifest RuntimeClient RuntimeContext",
    "_contracts.sweeper": "Sweeper SweepPlan",
    "_contracts.verb": "Verb VerbContext",
    "_files.documents": "Source",
    "_files.listing": "FileEntry list_folder",
    "_files.logs": "LogFile",
    "_files.screen": "shown_lines",
    "_files.streams": "pack_files unpack_files",
    "_host.store.plugin_store": "PluginStore Table",
    "_model.attempt": "AttemptStatus Dependency Failure Job RestartPlan RetryBudget",
    "_model.errors": "InputError NotFoundError OarlockError UnavailableError",
    "_model.info": "AttemptInfo JobInfo Usage",
    "_model.job": "Event FrameworkVersion JobStatus ReplicaState",
    "_model.log": "LogChunk LogPage LogRequest",
    "_model.options": "Duration Integer Options Size Text",
    "_model.pod": "Address Endpoint Peers Pod Replica",
    "_model.queue": "NodeQuota QueueInfo QueueState QuotaSummary",
    "_model.resources": "Resources",
    "_model.spec": "JobSpec RoleSpec",
    "_model.sweep": "Point SweepInfo",
    "_plugins.hookspecs": "hookimpl",
    "_plugins.registry": "PluginInfo",
    "_supervisor.supervisor": "ReplicaSupervisor",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
        return getattr(importlib.import_module(f"oarlock.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
