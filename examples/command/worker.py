"""Counts the primes in the ranges that the dealer gives it, below 100,000."""

import math
import os
import socket

host, port = os.environ["OARLOCK_PEERS_DEALER"].rsplit(":", 1)


def next_start() -> int:
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"?")
        return int(connection.makefile().readline())


count = 0
while (start := next_start()) < 100_000:
    for n in range(max(2, start), start + 10_000):
        count += all(n % divisor for divisor in range(2, math.isqrt(n) + 1))
print(f"found {count} primes")
