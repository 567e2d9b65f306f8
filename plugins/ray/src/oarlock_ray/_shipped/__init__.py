"""Scripts that run in replicas. They use the standard library and Ray, and parse on Python 3.6."""
