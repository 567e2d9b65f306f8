"""Makes an attempt's Service again if it is deleted, since its pods find each other through it."""

import contextlib
from collections.abc import Callable
from functools import cached_property

from oarlock import Job, Manifest, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes._api import METADATA_ONLY, Api, ApiError
from oarlock_kubernetes._checks import denied
from oarlock_kubernetes._watches import Watches


class Services:
    """`render` gives an attempt's Service, and `labels` select this home's."""

    def __init__(
        self, api: Api, watches: Watches, labels: dict[str, str], render: Callable[[Job], Manifest]
    ) -> None:
        self._api = api
        self._watches = watches
        self._labels = labels
        self._render = render

    def repair(self, job: Job) -> None:
        """For an attempt with live pods. Only the controller watches, so only it repairs."""
        if not self._watches.running(names.POD):
            return
        # The job may be well without it. The next event tries again.
        with contextlib.suppress(ApiError, UnavailableError):
            if self._may_watch and self._is_missing(job):
                self._create(job)

    @cached_property
    def _may_watch(self) -> bool:
        try:
            return not denied(self._api, names.SERVICE, ("list", "watch"))
        except ApiError:  # they may not even ask
            return False

    def _is_missing(self, job: Job) -> bool:
        self._watches.add(names.SERVICE, "task", self._labels)
        watching = self._watches.running(names.SERVICE)
        return watching is not None and names.attempt_name(job) not in watching[0].objects(job.id)

    def _create(self, job: Job) -> None:
        path = self._api.path(names.CONFIG_MAP, names.attempt_name(job))
        owner = self._api.request("GET", path, missing_ok=True, accept=METADATA_ONLY)
        if owner is None:  # the pods are about to go too
            return
        service = self._render(job)
        service["metadata"]["ownerReferences"] = [names.owner_reference(owner)]
        self._api.create(names.SERVICE, service, brief=True)
