"""Bash goes on after a command that it cannot find, so the job gets a warning."""

from . import job


def main(name: str) -> int:
    job.say(f"slurm_script: {name}: command not found")
    job.report("missing", f"{name}: command not found")
    return 127
