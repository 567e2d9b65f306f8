"""The programs that run in a replica, as its files. Only the standard library, and Python 3.6."""
