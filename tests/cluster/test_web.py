"""The web page, in Chromium, in front of three real nodes."""

import subprocess

import pytest

from browsing import chromium, tab
from job_page import OFTEN, go_through_a_jobs_life
from nodes import NAMES
from serving import server

__all__ = ["chromium", "server", "tab"]
pytestmark = pytest.mark.nodes


def test_a_job_is_followed_and_changed_in_the_page(lab, server, tab):
    lab.grant("oarlock-nodes")
    lab.configure(OFTEN)
    go_through_a_jobs_life(tab, server.start(), "prod", NAMES, {"resources": {"gpu": 8}})


def test_a_pod_changes_none_of_the_addresses_that_the_browser_watches(lab, oarlock):
    before = subprocess.check_output(["ip", "-oneline", "address"], text=True)
    here = {"kubernetes": {"node_selector": {"kubernetes.io/hostname": "lab"}}}
    oarlock.until(lab.submit("sleep 600", options=here), "running")
    assert subprocess.check_output(["ip", "-oneline", "address"], text=True) == before
