"""Slurm batch scripts for Oarlock."""

OARLOCK_API = 1
