"""Usage reports and backups."""

__all__: list[str] = []

OARLOCK_API = 1
