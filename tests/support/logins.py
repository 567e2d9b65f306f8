"""A credential plugin, certificates and proxies, for tests of how a cluster is reached."""

import base64
import contextlib
import json
import select
import socket
import socketserver
import subprocess
import threading

VERSION = "client.authentication.k8s.io/v1"


def plugin(folder, script="", **keys):
    """A kubeconfig's user. Its command runs `script`, and then gives $TOKEN.

    Each run adds its process id to the file `runs`.
    """
    answer = {"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "%s"}}
    path = folder / "cloud-login"
    lines = [f"echo $$ >>'{folder}/runs'", script, f"printf '{json.dumps(answer)}' \"$TOKEN\""]
    path.write_text("\n".join(["#!/bin/sh", *lines]))
    path.chmod(0o755)
    return {"exec": {"apiVersion": VERSION, "command": str(path), **keys}}


def runs(folder):
    path = folder / "runs"
    return [*map(int, path.read_text().split())] if path.exists() else []


def certificate(folder, name, *extensions, signer=None):
    """Makes NAME.crt and NAME.key, with no extension but these."""
    config = folder / f"{name}.cnf"
    lines = "\n".join((*extensions, "subjectKeyIdentifier=none", "authorityKeyIdentifier=none"))
    config.write_text(f"[req]\ndistinguished_name=dn\nx509_extensions=ext\n[dn]\n[ext]\n{lines}\n")
    command = ["openssl", "req", "-x509", "-config", config, "-nodes", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
    command += ["-CA", f"{signer}.crt", "-CAkey", f"{signer}.key"] if signer else []
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def embedded(path):
    return base64.b64encode(path.read_bytes()).decode()


class Tunnel(socketserver.ThreadingTCPServer):
    """An HTTP and SOCKS5 proxy that wants a password. Every host leads to `port` here."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = port
        self.asked = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def url(self, scheme, password="p%40ss:w%2Frd"):
        return f"{scheme}://ann:{password}@127.0.0.1:{self.server_address[1]}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            if host := self._socks() if self.rfile.peek(1)[:1] == b"\5" else self._http():
                self.server.asked.append(host)
                with socket.create_connection(("127.0.0.1", self.server.port)) as far:
                    self._pump({self.request: far, far: self.request})

    def _http(self):
        lines = [*iter(lambda: self.rfile.readline().strip(), b"")]
        known = b"Proxy-Authorization: Basic " + base64.b64encode(b"ann:p@ss:w/rd") in lines
        self.wfile.write(b"HTTP/1.1 %s\r\n\r\n" % (b"200 OK" if known else b"407 Who is it"))
        return known and lines[0].split()[1].decode().rpartition(":")[0]

    def _socks(self):
        def counted():
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1)
        counted()
        self.wfile.write(b"\5\2")
        self.rfile.read(1)
        known = (counted(), counted()) == (b"ann", b"p@ss:w/rd")
        self.wfile.write(b"\1\0" if known else b"\1\1")
        if not known:
            return None
        by_name = self.rfile.read(4)[3] == 3
        host = counted().decode() if by_name else socket.inet_ntoa(self.rfile.read(4))
        self.rfile.read(2)
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        return host

    def _pump(self, other):
        while True:
            for end in select.select([*other], [], [])[0]:
                if not (data := end.recv(1 << 16)):
                    return
                other[end].sendall(data)
