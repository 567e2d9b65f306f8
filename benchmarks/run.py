"""Measure Oarlock's speed targets, each beside its baseline. Exits 1 if any is missed or breaks.

A subject is a file in subjects/ with a docstring and `measure(bench)`, which yields `Result`s.
"""

import argparse
import ast
import importlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from harness import Bench, Result, Stopwatch

SUBJECTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("subjects/[!_]*.py"))}
TESTS = Path(__file__).parents[1] / "tests"
# The script that starts the cluster which a subject needs.
ON_CLUSTER = {
    **dict.fromkeys(("chaos_pods", "cluster", "pod_restart"), TESTS / "cluster/with-cluster"),
    **dict.fromkeys(("chaos_slurm", "slurm"), TESTS / "slurm/with-slurm"),
}


def main() -> int:
    options = parse_arguments()
    unwind_on_term()
    if options.into:
        measure(*options.names, options.rounds, options.into)
        return 0
    names = options.names or [n for n in SUBJECTS if options.cluster or n not in ON_CLUSTER]
    for script in {ON_CLUSTER[name] for name in names if name in ON_CLUSTER}:
        subprocess.run(["bash", script, "--install"], check=True, stdout=sys.stderr)
    cores, load = os.cpu_count(), os.getloadavg()[0]
    print(f"{platform.platform()}, {cores} cores, Python {platform.python_version()}")
    print(f"Load {load:.2f} at the start; medians of {options.rounds} rounds\n", flush=True)
    results, broken = [], []
    try:
        for name in names:
            try:
                results += measure_apart(name, options.rounds)
            except subprocess.CalledProcessError:
                broken.append(name)
    except KeyboardInterrupt:
        return 130
    finally:
        print_table(results)
    if broken:
        print(f"\nCould not measure: {', '.join(broken)}")
    return 1 if broken or not all(result.met for result in results) else 0


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:12}{summary(path)}" for name, path in SUBJECTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"subjects:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="default: all that need no cluster"
    )
    parser.add_argument(
        "--cluster", action="store_true", help="also those that start a test cluster (as root)"
    )
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, default=7, help="samples of each side (default: 7)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SUBJECTS]:
        parser.error(f"no subject is named {unknown[0]}; choose from {', '.join(SUBJECTS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def summary(path: Path) -> str:
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return docstring.partition("\n")[0]


def unwind_on_term() -> None:
    """As on Ctrl-C, or detached controllers and jobs would be left running."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def measure_apart(name: str, rounds: int) -> list[Result]:
    """In a process of its own, or one subject's imports and heap would colour the next's."""
    print(f"measuring {name}", end="", file=sys.stderr, flush=True)
    with Stopwatch() as watch, tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, __file__, name, f"--rounds={rounds}", f"--into={file.name}"]
        cluster = ["bash", ON_CLUSTER[name]] if name in ON_CLUSTER else []
        env = {**os.environ, "LAB_NODES": "3" if name == "chaos_pods" else "1"}
        with subprocess.Popen([*cluster, *command], env=env) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.terminate()  # not killed, so that it can clean up
                process.wait()
                raise
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        results = [Result(**keys) for keys in json.load(file)]
    print(f": took {watch.seconds:.0f} s", file=sys.stderr)
    return results


def measure(name: str, rounds: int, into: Path) -> None:
    subject = importlib.import_module(f"subjects.{name}")
    with Bench(rounds) as bench:
        into.write_text(json.dumps([asdict(result) for result in subject.measure(bench)]))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(results: list[Result]) -> None:
    """As Markdown, to paste into the docs."""
    rows = [("What", "Measured", "Baseline", "Against", "Ratio", "Target", "Verdict")]
    rows += [
        (
            result.what,
            f"{figure(result.measured)} {result.unit}",
            f"{figure(result.baseline)} {result.unit}",
            result.against,
            figure(result.ratio),
            f"<= {figure(result.at_most)}",
            "met" if result.met else "MISSED",
        )
        for result in results
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print(f"| {' | '.join(map(str.ljust, row, widths))} |")


if __name__ == "__main__":
    sys.exit(main())
