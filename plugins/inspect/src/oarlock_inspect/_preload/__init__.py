"""Imports a job's `preload` modules once, and forks its Pythons from there."""

from collections.abc import Sequence

from oarlock import JobSpec


def check(spec: JobSpec) -> Sequence[str]:
    raise NotImplementedError


def source(spec: JobSpec) -> str:
    raise NotImplementedError
