"""The web page, in Chromium, in front of three real nodes."""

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
