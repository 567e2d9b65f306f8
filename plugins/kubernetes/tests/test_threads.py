"""A runtime is shared by the controller's threads."""

import contextlib
import json

import pytest

from oarlock import RuntimeContext
from oarlock_kubernetes import KubernetesRuntime


@pytest.mark.parametrize(
    "part", ["_api", "_launcher", "_replicas", "_transfers", "_planner", "_readers"]
)
def test_threads_that_make_a_part_at_once_get_the_same_one(tmp_path, part):
    """From Python 3.12 each of them runs the cached property's function."""
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:1"}}],
    }
    (path := tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    folders = dict.fromkeys(("folder", "plugin_folder", "config_dir"), tmp_path)
    context = RuntimeContext(name="prod", home_id="home", queues=None, **folders)
    options = KubernetesRuntime.options_model(kubeconfig=str(path))
    with contextlib.closing(KubernetesRuntime(context, options)) as runtime:
        make = getattr(KubernetesRuntime, part).func
        assert make(runtime) is make(runtime)
