"""Kubeconfigs, certificates, proxies and logins, against a stand-in server that speaks TLS."""

import base64
import contextlib
import http.client
import http.server
import json
import os
import ssl
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pexpect
import pytest

from logins import VERSION, Tunnel, certificate, embedded, plugin, runs
from oarlock import InputError, UnavailableError
from oarlock_kubernetes import _login
from oarlock_kubernetes._api import Api
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._kubeconfig import Target, resolve
from oarlock_kubernetes._options import KubernetesOptions
from oarlock_kubernetes._proxies import find_proxy
from scratch import BIN, alive, eventually


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """With no key identifiers, like those of older EKS clusters."""
    folder = tmp_path_factory.mktemp("pki")
    for name in ("ca", "stranger"):
        certificate(folder, name, "basicConstraints=critical,CA:TRUE")
    certificate(folder, "server", "subjectAltName=IP:127.0.0.1,DNS:localhost", signer="ca")
    certificate(folder, "ann", "extendedKeyUsage=clientAuth", signer="ca")
    return folder


class Handler(http.server.BaseHTTPRequestHandler):
    """Says who asked. A token that begins with `expired`, or was `revoked`, is refused."""

    def do_GET(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        subject = (self.connection.getpeercert() or {}).get("subject")
        self.server.seen.append(self.headers)
        if token.startswith("expired") or token in self.server.revoked:
            self._answer(401, {"message": "Unauthorized"})
        elif "Upgrade" in self.headers:
            self._answer(400, {"message": f"hello {token}"})
        else:
            self._answer(200, {"who": subject[0][0][1] if subject else token})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"].startswith("Bearer expired"):
            self._answer(401, {"message": "Unauthorized"})
        elif self.path.endswith("/selfsubjectreviews"):
            name = self.headers["Authorization"].partition("-")[0]
            self._answer(201, {"status": {"userInfo": {"username": name}}})
        else:
            self.rfile.read(1)  # until the client gives up

    def _answer(self, status, body):
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(data)


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, pki, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.crt")
        tls.load_cert_chain(pki / "server.crt", pki / "server.key")
        tls.verify_mode, tls.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_DEFAULT
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url, self.path = f"https://127.0.0.1:{self.server_port}", folder / "kubeconfig"
        self.cluster = {"server": self.url, "certificate-authority-data": embedded(pki / "ca.crt")}
        self.seen, self.revoked = [], set()

    def write(self, user, cluster=None):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": self.cluster | (cluster or {})}],
            "users": [{"name": "u", "user": user}],
        }
        self.path.write_text(json.dumps(config, indent="\t"))

    def api(self, user, cluster=None, timeout=20):
        self.write(user, cluster)
        return Api(resolve(KubernetesOptions(kubeconfig=str(self.path)), self.path.parent), timeout)


@pytest.fixture
def server(pki, tmp_path):
    with Server(pki, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def clock(monkeypatch):
    """Moves the time that logins see."""
    now = types.SimpleNamespace(ahead=0.0)
    now.time, now.monotonic = lambda: 2e9 + now.ahead, lambda: now.ahead
    monkeypatch.setattr(_login, "time", now)
    return now


def who(api):
    """Asked in a thread, as the controller does."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(api.request, "GET", "/who").result()["who"]


def refusal(api):
    with pytest.raises(UnavailableError) as caught:
        who(api)
    return str(caught.value)


def greeting(api):
    with pytest.raises(UnavailableError) as caught:
        Container(api, "p", "c").sh(":")
    return str(caught.value).rpartition(": ")[2]


# Files


def test_empty_files_are_skipped_and_paths_are_relative_to_their_own_file(server, pki, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/token").write_text("from-file\n")
    texts = {
        "empty": "",
        "comment": "# nothing yet\n",
        "nulls": "apiVersion: v1\nclusters: null\ncontexts: null\ncurrent-context: ''\nusers: null",
        "other/users": "users: [{name: u, user: {tokenFile: token, exec: null}}]",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    relative = os.path.relpath(pki / "ca.crt", tmp_path)
    server.write({"token": "no"}, {"certificate-authority-data": None})
    server.path.write_text(
        server.path.read_text().replace('-data": null', f'": {json.dumps(relative)}')
    )
    paths = os.pathsep.join([*texts, os.devnull, "absent", "kubeconfig"])
    assert who(Api(resolve(KubernetesOptions(kubeconfig=paths), tmp_path), 20)) == "from-file"


@pytest.mark.parametrize(
    ("user", "cluster", "words"),
    [
        ({"as-groups": ["a"]}, {}, "as-groups or as-user-extra without `as`"),
        ({"as": "a", "as-groups": "s3cret"}, {}, "as-groups of user u: input should be a valid"),
        ({"as": "a\nb: s3cret"}, {}, "as of user u"),
        ({"token": "s3cret\ns3cret"}, {}, "its token has a line break"),
        ({"tokenFile": "absent"}, {}, "cannot read .*absent: No such file"),
        ({"exec": {"command": "x"}}, {}, "exec.apiVersion of user u: field required"),
        ({"client-certificate-data": "czNjcmV0"}, {}, "cannot load its client certificate"),
        ({}, {"certificate-authority-data": "czNjcmV0"}, "authority is not a PEM certificate"),
        ({}, {"certificate-authority-data": "s"}, "certificate-authority-data is not base64"),
        ({}, {"proxy-url": "ftp://a:s3cret@127.0.0.1"}, "proxy-url is not an http://"),
        ({}, {"proxy-url": "http://a:s3cret/@127.0.0.1"}, "proxy-url is not an http://"),
        ({}, {"server": "127.0.0.1:1"}, "must start with https://"),
    ],
)
def test_a_bad_entry_is_named_and_no_credential_is_quoted(server, user, cluster, words):
    with pytest.raises((InputError, UnavailableError), match=words) as caught:
        who(server.api(user, cluster))
    assert "s3cret" not in str(caught.value)
    assert not server.seen


def test_an_edited_kubeconfig_applies_at_once_unless_it_is_unusable(server, clock):
    def later():
        clock.ahead += 1
        return who(api)

    api = server.api({"token": "first"})
    assert who(api) == "first"
    server.write({"token": "second"})
    assert later() == "second"
    server.path.write_text("{")
    assert later() == "second"
    server.write({"token": "third"}, {"server": "https://127.0.0.1:1"})
    assert later() == "second"
    server.revoked.add("second")
    assert "it now leads to https://127.0.0.1:1" in refusal(api)


def test_a_rotated_token_file_is_read_again(server, tmp_path, clock):
    (tmp_path / "token").write_text("first")
    api = server.api({"tokenFile": "token"})
    assert who(api) == "first"
    (tmp_path / "token").write_text("second")
    clock.ahead += 61
    assert who(api) == "second"


def test_a_refused_token_says_where_to_renew_it(server):
    said = "the login of context c does not work (the cluster refuses it); renew its credentials"
    assert refusal(server.api({"token": "expired"})) == f"{said} in {server.path}"


def test_a_password_and_an_oidc_provider_work(server):
    assert who(server.api({"username": "a", "password": "b"})) == "Basic YTpi"
    claims = base64.urlsafe_b64encode(b'{"exp": 9999999999}').decode().rstrip("=")
    provider = {"name": "oidc", "config": {"id-token": f"a.{claims}.c"}}
    assert who(server.api({"auth-provider": provider})) == f"a.{claims}.c"
    provider = {"name": "azure", "config": {}}
    assert "auth-provider azure gave no token" in refusal(server.api({"auth-provider": provider}))


def test_impersonation_is_sent_with_requests_streams_and_websockets(server):
    user = {"token": "t", "as": "zoë", "as-uid": "7", "as-groups": ["a, b", "c"]}
    api = server.api(user | {"as-user-extra": {"acme.com/scope": ["x", "y"]}})
    assert (who(api), greeting(api)) == ("t", "hello t")
    assert b"".join(api.stream("/watch", {}, 20))
    assert len(server.seen) == 3
    for headers in server.seen:
        assert headers["Impersonate-User"].encode("latin-1").decode() == "zoë"
        assert headers["Impersonate-Uid"] == "7"
        assert headers.get_all("Impersonate-Group") == ["a, b", "c"]
        assert headers.get_all("Impersonate-Extra-acme.com%2Fscope") == ["x", "y"]


# Certificates and proxies


def test_no_temporary_file_is_kept_or_needed(server, pki, tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    user = {"client-certificate-data": embedded(pki / "ann.crt")}
    api = server.api(user | {"client-key-data": embedded(pki / "ann.key")})
    assert who(api) == "ann"
    temporary.rmdir()
    assert (who(api), greeting(api)) == ("ann", "hello")  # each is a new connection


def test_an_authority_that_strict_checking_refuses_is_trusted(server, pki):
    strict = ssl.create_default_context(cafile=pki / "ca.crt")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13
    link = http.client.HTTPSConnection(*server.server_address, context=strict)
    with contextlib.closing(link), pytest.raises(ssl.SSLError, match="Key Identifier"):
        link.connect()
    api = server.api({"token": "t"})
    assert (who(api), greeting(api)) == ("t", "hello t")
    assert not api.websocket("/")[1]["sslopt"]["context"].verify_flags & ssl.VERIFY_X509_STRICT


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_the_authority_and_the_name_are_still_verified(server, pki):
    stranger = {"certificate-authority-data": embedded(pki / "stranger.crt")}
    for wrong in (stranger, {"certificate-authority-data": None}, {"tls-server-name": "x.test"}):
        api = server.api({"token": "t"}, wrong)
        assert "certificate verify failed" in refusal(api)
        with pytest.raises(UnavailableError, match="certificate verify failed"):
            Container(api, "p", "c").sh(":")
    assert not server.seen
    unchecked = {"certificate-authority-data": None, "insecure-skip-tls-verify": True}
    for right in (unchecked, {"tls-server-name": "localhost"}):
        api = server.api({"token": "t"}, right)
        assert (who(api), greeting(api)) == ("t", "hello t")


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_gets_its_password_and_resolves_the_name(server, scheme):
    with Tunnel(server.server_port) as tunnel:
        cluster = {"server": "https://localhost:1", "proxy-url": tunnel.url(scheme)}
        api = server.api({"token": "t"}, cluster)
        assert (who(api), greeting(api)) == ("t", "hello t")
        assert tunnel.asked == ["localhost"] * 2
        assert not any("Proxy-Authorization" in headers for headers in server.seen)
        said = refusal(server.api({"token": "t"}, {"proxy-url": tunnel.url(scheme, "s3cret")}))
    assert "through the proxy" in said
    assert "s3cret" not in said


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("api.corp.test", "", True),
        ("api.corp.test", "other.test, corp.test", False),
        ("api.corp.test", "*.corp.test", False),
        ("api.corp.test", "orp.test,api.corp.test:80", True),
        ("api.corp.test", "api.corp.test:443", False),
        ("api.corp.test", "*", False),
        ("192.0.2.7", "192.0.2.0/24", False),
        ("192.0.2.7", "192.0.2.8", True),
        ("127.0.0.1", "", False),
        ("[::1]", "", False),
    ],
)
def test_the_environment_chooses_a_proxy_as_for_kubectl(host, no_proxy, proxied):
    found = find_proxy(f"https://{host}", "", {"https_proxy": "p.test:1", "NO_PROXY": no_proxy})
    assert (found and found.url) == ("http://p.test:1" if proxied else None)


def test_a_server_that_answers_all_but_changes_is_not_called_unreachable(server):
    api = server.api({"token": "t"}, timeout=2)
    with pytest.raises(UnavailableError, match="accept a change; an admission webhook may be"):
        api.request("POST", "/pods", {})


# Credential plugins


def test_a_plugin_runs_again_only_when_its_answer_expires_or_is_refused(server, tmp_path, clock):
    status = '{"token": "t%s", "expirationTimestamp": "2033-05-18T04:33:20Z"}'  # in an hour
    script = f"""printf '{{"apiVersion": "{VERSION}", "status": {status}}}' $(wc -l <runs); exit"""
    api = server.api(plugin(tmp_path, script, command="./cloud-login", env=None))
    assert [who(api), who(api)] == ["t1", "t1"]
    server.revoked.add("t1")
    assert greeting(api) == "hello t2"
    clock.ahead += 3601
    assert [who(api), who(api)] == ["t3", "t3"]


def test_a_plugin_gets_its_settings_and_may_give_a_certificate(server, pki, tmp_path):
    status = {"clientCertificateData": (pki / "ann.crt").read_text()}
    status["clientKeyData"] = (pki / "ann.key").read_text()
    (tmp_path / "answer").write_text(json.dumps({"apiVersion": VERSION, "status": status}))
    script = 'printenv KUBERNETES_EXEC_INFO >"$1$SUFFIX"; exec cat answer'
    env = [{"name": "SUFFIX", "value": ".json"}]
    user = plugin(tmp_path, script, args=["$a b"], env=env, provideClusterInfo=True)
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    assert who(server.api(user, {"extensions": extensions})) == "ann"
    cluster = server.cluster | {"config": {"audience": "a"}}
    spec = json.loads((tmp_path / "$a b.json").read_text())["spec"]
    assert spec == {"interactive": False, "cluster": cluster}


@pytest.mark.parametrize(
    ("script", "keys", "words"),
    [
        ('echo "run sso login: $A_KEY" >&2; exit 3', {}, "exited with code 3: run sso login: $A_K"),
        ("echo s3cret", {}, "cloud-login did not print an ExecCredential"),
        ("TOKEN=", {}, "neither a token nor a certificate"),
        ("TOKEN=s3cret", {"apiVersion": "v0"}, "and the kubeconfig asks for v0"),
        ("TOKEN=expired-s3cret", {}, "(the cluster refuses it)"),
        ("", {"interactiveMode": "Always"}, "cloud-login needs a terminal"),
        ("", {"command": "no-such", "installHint": "Get\nit"}, "No such file or directory. Get it"),
    ],
)
def test_a_failed_login_says_why_and_how_to_renew_it(
    server, tmp_path, monkeypatch, script, keys, words
):
    monkeypatch.setenv("A_KEY", "s3cret")
    said = refusal(server.api(plugin(tmp_path, script, **keys)))
    assert words in said
    assert said.endswith("log in again, and then run `oarlock doctor` in that terminal")
    assert "s3cret" not in said


@pytest.mark.parametrize("script", ["exit 1", "TOKEN=expired"])
def test_a_failing_plugin_is_run_less_and_less_often(server, tmp_path, clock, script):
    api, tried = server.api(plugin(tmp_path, script)), []
    for clock.ahead in range(0, 1000, 5):
        before = runs(tmp_path)
        refusal(api)
        tried += [clock.ahead] * (runs(tmp_path) != before)
    assert tried == [0, 5, 15, 35, 75, 155, 315, 615, 915]
    server.write({"token": "new"})
    assert who(api) == "new"


def test_a_plugin_that_hangs_is_killed_with_its_children(server, tmp_path):
    script = "printf 'Code: ' >&2; sleep 600 & echo $! >>runs; wait"
    said = refusal(server.api(plugin(tmp_path, script), timeout=3))
    assert "cloud-login gave no answer in 3 seconds: Code:" in said
    assert len(runs(tmp_path)) == 2
    eventually(lambda: not any(map(alive, runs(tmp_path))))


def test_closing_ends_a_plugin_that_is_running(server, tmp_path):
    api = server.api(plugin(tmp_path, "exec sleep 600"), timeout=600)
    with ThreadPoolExecutor(1) as pool:
        said = pool.submit(refusal, api)
        eventually(lambda: runs(tmp_path) and api.login._runner._running)
        api.close()
        assert "exited with code -9" in said.result()


# The shells of jobs


@pytest.fixture
def shell(server, tmp_path, monkeypatch):
    """Submits in a shell with these variables, and gives the `Api` that a controller would have."""
    server.write(plugin(tmp_path))
    where = (str(server.path), "c", "n", server.url)

    def submit(**env):
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            name = Api(Target(*where, "", tmp_path / "shells"), 20).keep_shell()
        return Api(Target(*where, name, tmp_path / "shells"), 20)

    return submit


def test_each_job_keeps_its_own_shell_while_that_works(shell, server, tmp_path):
    server.write(plugin(tmp_path, "TOKEN=$ANYTHING$(wc -l <runs)"))
    ann, bob = shell(ANYTHING="ann"), shell(ANYTHING="bob")
    assert (who(ann), who(bob)) == ("ann1", "bob2")
    server.revoked |= {"ann1", "bob2"}
    assert (who(ann), who(bob)) == ("ann3", "bob4")
    assert shell(ANYTHING="ann", PWD="/", TMUX_PANE="%3").target == ann.target


def test_the_shells_of_one_user_are_kept_as_one_with_the_latest_variables(shell, server, tmp_path):
    jobs = [shell(SEED=str(seed), TOKEN=f"ann-{seed}") for seed in range(3)]
    assert len({job.target for job in jobs}) == len([*(tmp_path / "shells").iterdir()]) == 1
    assert who(shell(TOKEN="bob")) == "bob"
    assert who(jobs[0]) == "ann-2"


def test_only_a_later_login_with_the_same_profile_renews_a_job(shell, server, tmp_path, clock):
    shell(AWS_PROFILE="dev", TOKEN="earlier")
    clock.ahead += 1
    job = shell(AWS_PROFILE="dev", TOKEN="first")
    assert who(job) == "first"
    server.revoked.add("first")
    clock.ahead += 1
    shell(AWS_PROFILE="admin", TOKEN="admin")
    assert refusal(job).endswith("`oarlock doctor` in that terminal with AWS_PROFILE=dev")
    shell(AWS_PROFILE="dev", TOKEN="renewed")
    assert who(job) == "renewed"


@pytest.mark.parametrize("token", ["", "expired"])
def test_a_shell_whose_login_fails_neither_borrows_an_earlier_one_nor_hides_it(
    shell, server, token
):
    job = shell(TOKEN="first")
    server.revoked.add("first")
    shell(TOKEN="renewed")
    assert "does not work" in refusal(shell(TOKEN=token))
    assert who(job) == "renewed"


def test_shells_are_private_and_go_after_a_week_unused(shell, tmp_path):
    old, used = shell(AWS_PROFILE="old", TOKEN="old"), shell(TOKEN="used")
    for path in (folder := tmp_path / "shells").iterdir():
        assert not (path.stat().st_mode | folder.stat().st_mode) & 0o077
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    assert who(used) == "used"
    new = shell(TOKEN="new")
    assert {path.name for path in folder.iterdir()} == {used.target.shell, new.target.shell}
    assert "is no longer on record); log in again" in refusal(old)
    shell(AWS_PROFILE="old", TOKEN="again")
    assert who(old) == "again"


def test_a_command_at_a_terminal_waits_for_the_answer_to_a_prompt(oarlock, server, tmp_path):
    script = "printf 'Code: ' >&2; read TOKEN; sleep 2"  # for longer than the timeout
    server.write(plugin(tmp_path, script, interactiveMode="Always"))
    config = f'type = "kubernetes"\nkubeconfig = "{server.path}"\nrequest_timeout = 1'
    oarlock.configure(f"[runtimes.prod]\n{config}")
    with pexpect.spawn(str(BIN / "oarlock"), ["doctor"], timeout=60) as terminal:
        terminal.expect("Code: ")
        terminal.sendline("typed")
        terminal.expect(pexpect.EOF)
    assert {headers["Authorization"] for headers in server.seen} == {"Bearer typed"}
    assert len(runs(tmp_path)) == 1
