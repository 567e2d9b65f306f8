"""What the guides show for Slurm."""

import sys

import pytest

from guides import follow, pages_for, runtime_options


@pytest.mark.parametrize("page", pages_for("slurm"))
def test_a_page_does_what_it_shows(oarlock, lab, page):
    options = runtime_options("hpc")
    assert options.keys() == {"type", "ssh", "folder", "partition", "setup"}
    lab.configure(partition="main", setup=options["setup"].replace("~/venv", sys.prefix))
    follow(oarlock, page, "slurm")
