"""Fails the further nodes of a test cluster that has three."""

import contextlib
import json
import os
import subprocess

from lab import kubectl, lab_folder
from scratch import eventually

NAMES = ("lab", "lab2", "lab3")


def lab_node(action, name):
    # A node that is started must outlive the test, so it gets none of the test's environment.
    env = {"PATH": os.environ["PATH"], "HOME": str(lab_folder())}
    subprocess.run(["lab-node", action, name], env=env, check=True)


def is_usable(name):
    node = json.loads(kubectl("get", "node", name, "-o", "json"))
    ready = {"type": "Ready", "status": "True"}.items()
    healthy = any(ready <= condition.items() for condition in node["status"]["conditions"])
    return healthy and not node["spec"].get("taints")


@contextlib.contextmanager
def _failed(name, fail, mend):
    lab_node(fail, name)
    try:
        yield
    finally:
        lab_node(mend, name)
        eventually(lambda: is_usable(name), 120)


def killed(name):
    return _failed(name, "kill", "start")


def cut_off(name):
    return _failed(name, "cut", "join")
