"""The Python client. The command line is a thin layer on it."""
