"""MPI jobs for Oarlock."""

OARLOCK_API = 1
