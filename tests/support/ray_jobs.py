"""What the tests of real Ray share."""

import json
import re
import subprocess

from scratch import ROOT

EXAMPLE = ROOT / "examples/ray"
# The dashboard is a dozen processes, and most of the time that a cluster takes to start.
NO_DASHBOARD = {"ray": {"start_params": {"include-dashboard": "false"}}}
DESCRIBE = """
import json, os, ray

context = ray.init("auto")
nodes = {node["NodeName"]: node for node in ray.nodes()}

def on(name, function, **options):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as Affinity
    strategy = Affinity(nodes[name]["NodeID"], soft=False)
    return ray.get(ray.remote(function).options(scheduling_strategy=strategy, **options).remote())

def tell(**facts):
    os.write(1, f"\\nfacts {json.dumps({'nodes': nodes, **facts})} end\\n".encode())
"""


def require_private_network():
    """Fails if an interface leads out of this namespace, as a machine's or a container's does."""
    listed = subprocess.run(["ip", "-json", "-details", "link"], capture_output=True, check=True)
    for link in json.loads(listed.stdout):
        kind = link.get("linkinfo", {}).get("info_kind")
        closed = kind == "bridge" or (kind == "veth" and "master" in link)  # to a test's own host
        if "UP" in link["flags"] and not (closed or link["link_type"] == "loopback"):
            message = f"Ray would reach out through {link['ifname']}; use `tox -e ray`"
            raise RuntimeError(message)


def facts(log):
    """What a script that begins with `DESCRIBE` has told, or None so far."""
    told = re.search(r"facts (\{.*\}) end", log)
    return told and json.loads(told[1])


def example_job(oarlock, workers, **worker_keys):
    """The example's script, after which the command tells what its cluster is like."""
    script = (EXAMPLE / "train.py").read_text() + "ray.shutdown()\n" + DESCRIBE + "tell()\n"
    oarlock.write("train.py", script)
    head = {"command": "python3 train.py", "options": NO_DASHBOARD, **worker_keys}
    return {
        "framework": "ray",
        "roles": {"head": head, "worker": {"replicas": workers, **worker_keys}},
    }
