"""Kueue and coscheduling gangs for Oarlock's Kubernetes runtime."""

__all__: list[str] = []

OARLOCK_API = 1
