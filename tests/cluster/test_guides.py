"""What the guides show for Kubernetes."""

import pytest

from guides import follow, pages_for, runtime_options


@pytest.mark.parametrize("page", pages_for("cluster"))
def test_a_page_does_what_it_shows(oarlock, lab, page):
    options = runtime_options("prod")
    assert options.keys() == {"type", "namespace", "image"}
    lab.configure(f'namespace = "{lab.namespace}"')
    follow(oarlock, page, "cluster", replacing={options["image"]: lab.image})
