"""The program that a chaos round's replicas run: python chaos_replica.py FOLDER PART SIZE.

Each holds a file lock for as long as any of its processes lives, so its start marker can say
exactly who else was alive, whatever Oarlock believes. It needs only the standard library.
"""

import fcntl
import os
import sys
import time


def is_held(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    os.unlink(path)
    return False


def mark_start(name):
    # Nobody else starts meanwhile, so all who are found alive were alive together.
    with open("starts", "a") as starts:
        fcntl.flock(starts, fcntl.LOCK_EX)
        others = [other for other in os.listdir("alive") if is_held(f"alive/{other}")]
        fcntl.flock(os.open(f"alive/{name}", os.O_CREAT | os.O_RDONLY), fcntl.LOCK_SH)
        starts.write(" ".join([name, *others]) + "\n")


def await_gang(attempt, size):
    """As a rendezvous does; so part of a gang never finishes."""
    while True:
        with open("starts") as starts:
            if sum(line.startswith(attempt) for line in starts) >= size:
                return
        time.sleep(0.05)


def main(folder, part, size):
    os.chdir(folder)
    job, number, role, index = (
        os.environ[f"OARLOCK_{key}"] for key in ("JOB_ID", "ATTEMPT", "ROLE", "INDEX")
    )
    print(f"{role}-{index} of attempt {number}", flush=True)
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    mark_start(f"{job}:{number}:{role}-{index}:{gpus and f'{gpus}@{os.uname().nodename}'}")
    if part == "serve":
        import socket

        server = socket.create_server(("", int(os.environ["OARLOCK_PORT"])))
        while True:
            server.accept()[0].close()
    if part == "litter" and not os.fork():
        os.setsid()
        time.sleep(3600)
    await_gang(f"{job}:{number}:", int(size))
    time.sleep(0.3)
    troubled = part == "doomed" or (part == "flaky" and number == "1")
    if troubled and index == "1":
        print(f"Traceback (most recent call last):\nValueError: {part}", flush=True)
        os._exit(3 if part == "doomed" else 4)
    if troubled or part == "endless":
        time.sleep(3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
