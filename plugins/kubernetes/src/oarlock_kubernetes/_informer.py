"""One list-and-watch for one kind: a cache that is current, or says that it is not."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping

from pydantic_core import from_json

from oarlock import FrameworkVersion, Manifest, OarlockError, UnavailableError
from oarlock_kubernetes._api import Api, ApiError, Line
from oarlock_kubernetes._names import JOB_LABEL, POD

_MAX_PAUSE = 5.0
_RELIST_SECONDS = 900.0
_SLEEP_SECONDS = 10.0
_REMEMBERED_DELETIONS = 4096


def key_of(manifest: Manifest) -> str:
    """The job that an object belongs to, or else its own name."""
    metadata = manifest["metadata"]
    return str(metadata.get("labels", {}).get(JOB_LABEL) or metadata["name"])


class Informer:
    """`changed` gets the key of each object that changes, and every key when contact does.

    `broken` is called when a watch has died, as other connections then may have.
    With a `digest`, it covers all namespaces, keys objects by uid, and keeps only their digests.
    """

    def __init__(
        self,
        api: Api,
        kind: FrameworkVersion,
        query: Mapping[str, str],
        timeout: float,
        changed: Callable[[str], None],
        broken: Callable[[], None] = lambda: None,
        digest: Callable[[Manifest], Manifest] | None = None,
    ) -> None:
        self._api = api
        self._kind = kind
        self._query = dict(query)
        self._digest = digest
        self._timeout = timeout
        self._changed = changed
        self._broken = broken
        self._line = Line()
        self._listed_skew = _skew()
        self._lock = threading.Lock()
        self._objects: dict[str, dict[str, Manifest]] = {}
        self._deleted: OrderedDict[str, None] = OrderedDict()
        self._problem: str | None = None
        self._tried = threading.Event()

    def start(self, stop: threading.Event) -> None:
        threading.Thread(target=self._run, args=(stop,), daemon=True).start()

    def objects(self, key: str) -> dict[str, Manifest]:
        """By name. Raises `UnavailableError` rather than answer from a stale cache."""
        if not self._tried.wait(self._timeout):
            raise UnavailableError(f"waiting for the cluster at {self._api.target.server}")
        if self._has_slept():
            self._lose("catching up with the cluster")
            self._line.hang_up()
        with self._lock:
            if self._problem is not None:
                raise UnavailableError(self._problem)
            return dict(self._objects.get(key, {}))

    def expect(self, manifest: Manifest) -> None:
        """Add what was just created, which the watch may not have shown yet."""
        metadata = manifest["metadata"]
        with self._lock:
            if metadata["uid"] not in self._deleted:
                group = self._objects.setdefault(key_of(manifest), {})
                known = group.get(metadata["name"])
                if known is None or known["metadata"]["uid"] != metadata["uid"]:
                    group[metadata["name"]] = self._trim(manifest)

    def _has_slept(self) -> bool:
        """While a laptop sleeps only the wall clock moves, and its connections die unnoticed."""
        return abs(_skew() - self._listed_skew) > _SLEEP_SECONDS

    def _run(self, stop: threading.Event) -> None:
        version, listed_at, pause = None, 0.0, 0.0
        while not stop.wait(pause):
            try:
                if self._has_slept():
                    self._broken()
                    version = None
                if version is None or time.monotonic() - listed_at > _RELIST_SECONDS:
                    items, version = self._api.list(
                        self._kind, self._query, everywhere=bool(self._digest)
                    )
                    listed_at, self._listed_skew = time.monotonic(), _skew()
                    self._replace(items)
                began = time.monotonic()
                for reached in self._watch(version):
                    version = reached
                    if stop.is_set():
                        return
                # One that ends at once, as when a server drains, must not become a busy loop.
                pause = 0.0 if time.monotonic() - began > 0.5 else 0.5
            except Exception as error:
                pause = min(_MAX_PAUSE, max(0.1, 2 * pause))
                gone = isinstance(error, ApiError) and error.status == 410
                # After a broken stream, only a list that fails too says that contact is lost.
                if version is None and not gone:
                    known = isinstance(error, OarlockError)
                    self._lose(str(error) if known else f"the watch failed: {error!r}")
                elif not gone:
                    self._broken()
                version = None

    def _watch(self, version: str) -> Iterator[str]:
        """Applies events, and yields the version after each."""
        query = {"watch": 1, "resourceVersion": version, "allowWatchBookmarks": "true"}
        query |= {"timeoutSeconds": round(self._timeout), **self._query}
        # The server ends a healthy watch at its timeout, so a longer silence is a dead one.
        chunks = self._api.stream(
            self._api.path(self._kind, everywhere=bool(self._digest)),
            query,
            self._timeout * 1.1 + 2,
            self._line,
        )
        for line in _lines(chunks):
            event = from_json(line)  # twice as fast as json.loads
            manifest = event["object"]
            if event["type"] == "ERROR":
                raise ApiError(manifest.get("code", 500), manifest.get("message", ""))
            if event["type"] != "BOOKMARK":
                self._apply(manifest, deleted=event["type"] == "DELETED")
            yield manifest["metadata"]["resourceVersion"]

    def _apply(self, manifest: Manifest, *, deleted: bool) -> None:
        key, metadata = self._key(manifest), manifest["metadata"]
        with self._lock:
            group = self._objects.setdefault(key, {})
            if not deleted:
                group[metadata["name"]] = self._trim(manifest)
            else:
                group.pop(metadata["name"], None)
                self._deleted[metadata["uid"]] = None
                if len(self._deleted) > _REMEMBERED_DELETIONS:
                    self._deleted.popitem(last=False)
                if not group:
                    del self._objects[key]
        self._changed(key)

    def _replace(self, items: Iterable[Manifest]) -> None:
        fresh: dict[str, dict[str, Manifest]] = {}
        for manifest in items:
            fresh.setdefault(self._key(manifest), {})[manifest["metadata"]["name"]] = self._trim(
                manifest
            )
        with self._lock:
            old, recovered = self._objects, self._problem is not None
            keys = [key for key in old | fresh if recovered or old.get(key) != fresh.get(key)]
            self._objects, self._problem = fresh, None
        for key in keys:
            self._changed(key)
        self._tried.set()

    def _lose(self, problem: str) -> None:
        with self._lock:
            keys = [*self._objects] if self._problem is None else []
            self._problem = problem
        self._tried.set()
        for key in keys:
            self._changed(key)

    def _key(self, manifest: Manifest) -> str:
        return str(manifest["metadata"]["uid"]) if self._digest else key_of(manifest)

    def _trim(self, manifest: Manifest) -> Manifest:
        if self._digest:
            return self._digest(manifest)
        writes = manifest["metadata"].pop("managedFields", None) or ()
        if self._kind == POD:  # its environment lists every peer, which adds up in a large gang
            manifest["spec"] = {"nodeName": manifest.get("spec", {}).get("nodeName")}
            last = max((write.get("time", "") for write in writes), default="")
            manifest["metadata"]["managedFields"] = [{"time": last}]
        return manifest


def _skew() -> float:
    return time.time() - time.monotonic()


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)
