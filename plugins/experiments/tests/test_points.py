"""From a sweep's table and placeholders to its jobs."""

import contextlib
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import InputError, JobSpec
from oarlock.testing import Simulation
from oarlock_experiments._placeholders import filled


@pytest.fixture
def sim(tmp_path):
    with contextlib.closing(Simulation(tmp_path / "home", "capacity = { cpu = 2 }")) as made:
        yield made


def submit(sim, table, command="train {x}", **keys):
    job = {"sweep": table, "snapshot": False, "roles": {"worker": {"command": command}}, **keys}
    return sim.client.submit_all([job])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("1e-4, 0.10", "1e-4 0.10"),
        ("1..3,7", "1 2 3 7"),
        ("08..10", "08 09 10"),
        ("1..-1", "1 0 -1"),
        (r"a\,b,../c", "a,b ../c"),
        (["1..3", True, 2], "1..3 true 2"),
        (5, "5"),
    ],
)
def test_values_stay_as_they_were_typed(sim, values, expected):
    jobs = submit(sim, {"grid": {"x": values}})
    assert " ".join(job.point.parameters["x"] for job in jobs) == expected


def test_the_last_key_varies_fastest_and_points_go_over_the_grid(sim):
    table = {"points": [{"m": {"size": "s"}}, {"m.size": "l"}], "grid": {"a": "1,2", "b": "3,4"}}
    jobs = submit(sim, table, "{m.size}{a}{b} ${a} {} {{b}}", name="t")
    assert [job.name for job in jobs] == [f"t-{n}" for n in range(8)]
    assert [job.commands["worker"] for job in jobs[:5]] == [
        f"{word} ${{a}} {{}} {{{word[-1]}}}" for word in ("s13", "s14", "s23", "s24", "l13")
    ]
    assert sim.warnings == []


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"max_parallel": 2}, "sweep: has no points"),
        ({"grid": {"x": []}}, "sweep.grid.x: has no values"),
        ({"grid": {"x": "1,,2"}}, "has an empty value"),
        ({"grid": {"x": "[1,2]"}}, "leave out the brackets"),
        ({"grid": {"x": "0.1..0.3"}}, "is not a range of whole numbers"),
        ({"grid": {"x y": "1"}}, "is not a name"),
        ({"grid": {"x": "1..999999999999"}}, "the limit is 100,000"),
        ({"grid": dict.fromkeys("abcdef", "1..1000")}, "the limit is 100,000"),
        ({"grid": {"x": 1}, "max_parallel": 0}, "sweep.max_parallel"),
        ({"grid": {"x": 1}, "maxparallel": 1}, "did you mean 'max_parallel'"),
        ({"points": [{"x": 1}, {"y": 2}]}, "sweep.points.0: has no y"),
        ({"points": [{"x": 1}], "grid": {"x": 2}}, "is also in points"),
        ({"grid": {"x": ["1", "y" * 200_000]}}, "128 KiB"),
    ],
)
def test_a_wrong_sweep_stores_nothing(sim, table, words):
    with pytest.raises(InputError, match=re.escape(words)):
        submit(sim, table)
    assert (sim.client.list(), sim.client.sweeps()) == ([], [])


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("t {lr} {sead}", ["{sead} stays as it is; did you mean {seed}?", "parameter seed"]),
        ("t {LR} {seed}", ["{LR} stays as it is; did you mean {lr}?", "parameter lr"]),
        ("t ${lr} {seed:03d}", ["write {lr}", "write {seed}", "parameter lr", "parameter seed"]),
        ("t {lr} {seed} {other}", ["the parameters are lr, seed"]),
        ("t {lr} {seed} ${HOME} | awk '{print}'", []),
    ],
)
def test_misspelt_placeholders_and_unused_parameters_are_pointed_out(sim, command, expected):
    submit(sim, {"grid": {"lr": "1,2", "seed": 1}}, command)
    assert len(sim.warnings) == len(expected)
    assert all(words in said for words, said in zip(expected, sim.warnings, strict=True))


COMMANDS = [
    "printf %s {x}",
    'printf %s "{x}"',
    "printf %s '{x}'",
    """# it's\n: \\" "'" '"'; printf %s ''{x}"" """,
    """v="$(printf %s '{x}'.)"; printf %s "${v%.}" """,
    r': "a\"b#" $((1 << 2)); (printf %s {x})',
    """cat >/dev/null <<'A'\nit's\nA\nv=$(cat <<B\n{x}.\nB\n); printf %s "${v%.}" """,
    [shutil.which("bash"), "-euc", "printf %s $'{x}'"],
    ["printf", "%s", "{x}"],
]
PARTS = ["$(touch ran)", "`touch ran`", "; touch ran", "$HOME", "{x}", *"'\"\\ *\na~#\u00e9"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PARTS), max_size=4).map("".join))
def test_a_value_is_data_wherever_it_stands_in_shell_code(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("shell")
    for command in COMMANDS:
        spec = JobSpec.model_validate({"roles": {"w": {"command": command}}})
        role = filled(spec, {"x": value}).roles["w"]
        words = ["/bin/sh", "-c", role.command] if isinstance(command, str) else role.command
        env = {"PATH": "/usr/bin:/bin", **role.env}
        assert subprocess.check_output(words, env=env, cwd=folder).decode() == value, command
    assert not [*folder.iterdir()]


@pytest.mark.parametrize(
    "command", ["eval echo {x}", "bash -c 'echo {x}'", "echo $(({x}))", "cat <<'A'\n{x}\nA"]
)
def test_a_value_that_would_be_read_as_code_is_refused(sim, command):
    assert len(submit(sim, {"grid": {"x": "1,2"}}, command)) == 2
    with pytest.raises(InputError, match="cannot be kept as data"):
        submit(sim, {"grid": {"x": "1,$(touch ran)"}}, command)


def test_expand_leaves_a_value_alone(sim):
    [job] = submit(sim, {"grid": {"x": "$(OARLOCK_ROLE)$$"}}, ["t", "{x}"], expand=True)
    sim.settle()
    assert sim.cluster.pods(job.id)[0].spec.command == ("t", "$(OARLOCK_ROLE)$$")


def test_a_large_sweep_that_nothing_limits_gets_a_limit(sim):
    submit(sim, {"grid": {"x": "1..70"}})
    sim.settle()
    assert (len(sim.cluster.pods()), "64 will run at once" in sim.warnings[0]) == (64, True)
