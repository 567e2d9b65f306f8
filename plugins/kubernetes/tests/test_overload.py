"""A stand-in API server, for the answers that a real one cannot be made to give."""

import http.server
import json
import threading
import time

import pytest

from oarlock import LogFile, LogRequest, UnavailableError
from oarlock_kubernetes._api import Api, ApiError
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._followers import LogCopier
from oarlock_kubernetes._kubeconfig import Target
from oarlock_kubernetes._logs import LogCopy
from oarlock_kubernetes._names import POD

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tmp_path):
    """Gives an `Api` whose requests get these (status, headers, body) replies in turn."""
    replies, requests = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((time.monotonic(), self.path))
            status, headers, body = replies.pop(0) if len(replies) > 1 else replies[0]
            if status is None:  # hang up
                return
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, path = f"http://127.0.0.1:{server.server_port}", tmp_path / "kubeconfig"
    contexts = [{"name": "c", "context": {"cluster": "c"}}]
    path.write_text(
        json.dumps({"contexts": contexts, "clusters": [{"name": "c", "cluster": {"server": url}}]})
    )

    def start(*given):
        replies[:] = given
        return Api(Target(str(path), "c", "n", url), timeout=20), requests

    yield start
    server.shutdown()
    server.server_close()


def test_retry_after_is_honoured_and_a_server_error_is_retried(serve):
    api, requests = serve((429, {"Retry-After": "1"}, {}), (500, {}, {}), (200, {}, {"ok": 1}))
    assert api.request("GET", "/version") == {"ok": 1}
    assert requests[1][0] - requests[0][0] >= 1


def test_a_long_retry_after_quiets_every_request(serve):
    api, requests = serve((429, {"Retry-After": "200"}, {"message": "slow down"}))
    for words in ("slow down", "fewer requests"):
        with pytest.raises(UnavailableError, match=words):
            api.request("GET", "/version")
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("reply", "error", "tries"),
    [
        ((503, {}, b"<html>"), UnavailableError, 4),
        ((200, {}, b"<html>"), UnavailableError, 1),
        ((422, {}, {}), ApiError, 1),
    ],
)
def test_retries_are_bounded(serve, reply, error, tries):
    api, requests = serve(reply)
    with pytest.raises(error):
        api.request("GET", "/version")
    assert len(requests) == tries


@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (422, "ValidatingAdmissionPolicy 'a' with binding 'a' denied request: no", ApiError),
        (400, 'admission webhook "a" denied the request: no', ApiError),
        (400, "container not found", UnavailableError),
    ],
)
def test_admission_forbids_exec_whatever_its_status(serve, status, message, error):
    body = json.dumps({"message": message}).encode()
    api, _ = serve((status, {"Content-Length": str(len(body))}, body))
    with pytest.raises(error, match=message):
        Container(api, "p", "c").sh(":")


FORBIDDEN, FINE = (403, {}, {"message": "may not"}), (200, {}, {"ok": 1})
NOT_READY, DOWN = (500, {}, b"informer-sync failed"), (None, {}, b"")


@pytest.mark.parametrize("readyz", [FORBIDDEN, NOT_READY, FINE])
def test_a_server_that_forbids_while_it_starts_is_asked_again(serve, readyz):
    api, requests = serve(FORBIDDEN, readyz, FINE)
    assert api.request("GET", "/a") == {"ok": 1}
    assert [path for _, path in requests] == ["/a", "/readyz", "/a"]


@pytest.mark.parametrize("replies", [[FORBIDDEN, NOT_READY] * 4, [DOWN, FORBIDDEN]])
def test_a_server_that_starts_slowly_is_unavailable(serve, replies):
    api, _ = serve(*replies)
    with pytest.raises(UnavailableError, match=r"is not ready \(may not\)"):
        api.request("GET", "/a")


@pytest.mark.parametrize("readyz", [FINE, FORBIDDEN, (404, {}, {})])
def test_a_ready_servers_refusal_is_final(serve, readyz):
    api, requests = serve(FORBIDDEN, readyz, FORBIDDEN)
    with pytest.raises(ApiError, match=r"^may not$"):
        api.request("GET", "/a")
    assert len(requests) == 3


def test_a_list_whose_pages_expire_starts_again(serve):
    first = {"items": [{"n": 1}], "metadata": {"continue": "t"}}
    whole = {"items": [{"n": 1}, {"n": 2}], "metadata": {"resourceVersion": "9"}}
    api, _ = serve((200, {}, first), (410, {}, {}), (200, {}, whole))
    items, version = api.list(POD, {})
    assert ([item["n"] for item in items], version) == ([1, 2], "9")


# What a kubelet answers, with status 200, once it has removed a container or its log.
NO_CONTAINER = (200, {}, b"unable to retrieve container logs for containerd://81")
NO_FILE = (200, {}, b'failed to try resolving symlinks in path "/var/log/pods/a/main/0.log"')
DELETED = (200, {}, {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})
EVICTED = (200, {}, {"metadata": {}, "status": {"reason": "Evicted"}})


@pytest.mark.parametrize("complaint", [NO_CONTAINER, NO_FILE])
@pytest.mark.parametrize("pod", [DELETED, EVICTED, (404, {}, {})])
def test_a_log_that_went_with_its_pod_is_no_outage(serve, tmp_path, complaint, pod):
    api, _ = serve(complaint, pod, complaint, pod)
    copy = LogCopy(tmp_path / "log", "pod", 1 << 20)
    copy.mark("started")
    LogCopier().refresh(api, copy)
    LogCopier().finish(api, copy)
    assert (copy.complete, LogFile(copy.folder).size) == (True, 0)


def test_the_log_of_a_pod_that_stays_is_asked_for_again(serve, tmp_path):
    api, _ = serve(NO_CONTAINER, (200, {}, {"metadata": {}}))
    copy = LogCopy(tmp_path / "log", "pod", 1 << 20)
    with pytest.raises(UnavailableError, match="cannot save a log yet: unable to retrieve"):
        LogCopier().finish(api, copy)
    assert not copy.complete


LINES = [(1, b"a\n"), (2, b"b c\n"), (1, b"late\n"), (2, b"\n"), (2, b"\xff\n"), (3, b"no newline")]


def stamped(since=0):
    return b"".join(
        b"2026-01-01T00:00:0%d.000000001Z %s" % line for line in LINES if line[0] >= since
    )


@pytest.mark.parametrize("recorded", [True, False], ids=["cut off", "killed before recording"])
def test_a_log_cut_at_any_byte_resumes_without_loss_or_repeat(tmp_path, recorded):
    class Kubelet:
        cut = None

        def path(self, *_):
            return ""

        def stream(self, path, query, silence, line):
            data = stamped(int(query.get("sinceTime", "0Z")[-2]))[: self.cut]
            return (data[n : n + 7] for n in range(0, len(data), 7))

    for cut in range(len(stamped())):
        copy, kubelet = LogCopy(tmp_path / str(cut), "pod", 1 << 20), Kubelet()
        copy.mark("started")
        for kubelet.cut in (cut, None):
            copy.copy(kubelet, follow=None)
            if not recorded:
                (copy.folder / "position").unlink(missing_ok=True)
        saved = LogFile(copy.folder).read(LogRequest(replica="")).data
        assert saved == b"".join(text for _, text in LINES), cut
