"""The web page, in Chromium, in front of a real cluster."""

import subprocess

from browsing import chromium, tab
from job_page import OFTEN, go_through_a_jobs_life
from serving import server
from slurm_lab import NODES

__all__ = ["chromium", "server", "tab"]


def test_a_job_is_followed_and_changed_in_the_page(lab, server, tab):
    lab.configure(OFTEN)
    go_through_a_jobs_life(tab, server.start(), "hpc", NODES, {"resources": {"gpu": 4}})


def test_links_to_nodes_have_no_addresses_for_the_browser_to_see_change(lab):
    assert subprocess.check_output(["ip", "-6", "address", "show", "scope", "link"]) == b""
