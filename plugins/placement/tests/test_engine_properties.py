"""The engine against exhaustive search, on small clusters."""

import itertools
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_placement._cache import CandidateCache
from oarlock_placement._engine import place
from oarlock_placement._line import names_of
from oarlock_placement._objects import CLAIMS, GUESTS, PODS, Node, Occupant, Taint
from oarlock_placement._options import PlacementOptions
from oarlock_placement._request import Request, Shape

OPTIONS = PlacementOptions()
quick = settings(max_examples=250, deadline=None, derandomize=True, database=None)
strategies = st.sampled_from(["pack", "spread", "exclusive"])


@st.composite
def clusters(draw, zones=True):
    nodes, pods = [], []
    for number in range(draw(st.integers(0, 5))):
        total = {name: 1000 * draw(st.integers(0, 8)) for name in ("cpu", "gpu", PODS)}
        labels = {"pool": draw(st.sampled_from("aab"))}
        if zones and (zone := draw(st.sampled_from(["", "x", "y"]))):
            labels |= {OPTIONS.zone_label: zone, OPTIONS.rack_label: f"{zone}{number % 2}"}
        taints = draw(st.sampled_from([(), (), (), (Taint("t", "", "NoSchedule"),)]))
        problem = draw(st.sampled_from(["", "", "", "", "cordoned"]))
        nodes.append(Node(f"n{number}", total, labels, taints, problem))
        if draw(st.booleans()):
            usage = {"cpu": 500 * draw(st.integers(0, 9)), PODS: 1000, GUESTS: 1000}
            pods.append(Occupant(f"n{number}", usage))
    return nodes, pods


@st.composite
def requests(draw, roles, strategy=strategies):
    strategy, shapes = draw(strategy), []
    for number in range(draw(roles)):
        usage = {"cpu": 500 * draw(st.integers(0, 4)), "gpu": 1000 * draw(st.integers(0, 2))}
        usage |= {PODS: 1000, GUESTS: 1000, CLAIMS: 1000 * (strategy == "exclusive")}
        rules = [{}, {}, {"selector": {"pool": "a"}}, {"tolerations": [{"operator": "Exists"}]}]
        shapes.append(
            Shape(
                role=f"r{number}",
                count=draw(st.integers(1, 5)),
                usage={name: amount for name, amount in usage.items() if amount},
                constraints=draw(st.sampled_from(rules)),
            )
        )
    return Request(shapes=tuple(shapes), strategy=strategy)


def run(nodes, pods, request):
    candidates = CandidateCache(nodes, pods).view("now")
    before = [candidates.usage(index) for index in range(len(nodes))]
    placement = place(candidates, request, OPTIONS)
    assert [candidates.usage(index) for index in range(len(nodes))] == before
    return placement and names_of(candidates, placement)


def sound(nodes, pods, request, placement):
    for node in nodes:
        here = [s for s in request.shapes for name in placement[s.role] if name == node.name]
        there = [pod.usage for pod in pods if pod.node == node.name]
        for shape in here:
            tolerated = "tolerations" in shape.constraints or not node.taints
            selected = shape.constraints.get("selector", {}).items() <= node.labels.items()
            if node.problem or not (tolerated and selected):
                return False
        for name in {name for shape in here for name in shape.usage} & node.total.keys():
            if sum(u.get(name, 0) for u in [*there, *(s.usage for s in here)]) > node.total[name]:
                return False
        if request.strategy == "exclusive" and here and len(here) + len(there) > 1:
            return False
    return True


def solutions(nodes, pods, request):
    [shape] = request.shapes
    every = itertools.combinations_with_replacement([node.name for node in nodes], shape.count)
    return [names for names in every if sound(nodes, pods, request, {shape.role: names})]


@quick
@given(clusters(), requests(st.integers(1, 3)), st.integers(0, 99))
def test_a_gang_is_whole_overfills_nothing_and_ignores_input_order(cluster, request, seed):
    nodes, pods = cluster
    placement = run(nodes, pods, request)
    if placement:
        assert {r: len(n) for r, n in placement.items()} == {
            s.role: s.count for s in request.shapes
        }
        assert sound(nodes, pods, request, placement)
    assert run(random.Random(seed).sample(nodes, len(nodes)), pods[::-1], request) == placement


@quick
@given(clusters(), requests(st.just(1)))
def test_one_role_fits_exactly_when_brute_force_finds_a_way(cluster, request):
    assert bool(run(*cluster, request)) == bool(solutions(*cluster, request))


@quick
@given(clusters(zones=False), requests(st.just(1), st.sampled_from(["pack", "spread"])))
def test_pack_uses_the_fewest_nodes_and_spread_piles_least(cluster, request):
    def cost(names):
        return len(set(names)) if request.strategy == "pack" else max(Counter(names).values())

    if possible := solutions(*cluster, request):
        assert cost(run(*cluster, request)["r0"]) == min(map(cost, possible))


@quick
@given(clusters(), requests(st.just(1), st.just("pack")))
def test_pack_keeps_to_one_zone_whenever_it_can(cluster, request):
    zone = {node.name: node.labels.get(OPTIONS.zone_label) for node in cluster[0]}

    def together(names):
        zones = {zone[name] for name in names}
        return len(set(names)) == 1 or (len(zones) == 1 and None not in zones)

    if inside := [n for n in solutions(*cluster, request) if together(n) and zone[n[0]]]:
        chosen = run(*cluster, request)["r0"]
        assert together(chosen)
        assert len(set(chosen)) <= min(len(set(names)) for names in inside)
