"""Answers each request with the start of a range that nobody has had yet."""

import itertools
import os
import socket

starts = itertools.count(0, 10_000)
with socket.create_server((os.environ["OARLOCK_HOST"], int(os.environ["OARLOCK_PORT"]))) as server:
    while True:
        with server.accept()[0] as connection:
            if connection.recv(1):  # Oarlock's readiness probe connects, but asks for nothing
                connection.sendall(b"%d\n" % next(starts))
