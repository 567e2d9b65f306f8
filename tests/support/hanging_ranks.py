"""Ranks that hang, or that work without printing. Its arguments are a kind, and the odd rank."""

import ctypes
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time


def read_next_shard():
    time.sleep(600)


def deadlock():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def spin():
    count = 0
    while True:
        count += 1
        count -= 1


def hold_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def backtrack():
    re.match(r"(a+)+$", "a" * 100 + "b")


def open_a_dead_mount():
    with tempfile.TemporaryDirectory(dir=".") as folder:
        os.mkfifo(f"{folder}/data")
        os.open(f"{folder}/data", os.O_RDONLY)


def wait_for_a_tool():
    subprocess.run(["sleep", "600"])


def be_stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def debug():
    breakpoint()
    return "continued"


def receive_from_nobody():
    dist.recv(torch.zeros(1), (rank + 1) % dist.get_world_size())


def load_a_batch():
    class Stuck(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield read_next_shard()

    next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=1, multiprocessing_context="fork")))


HANGS = (
    *("read_next_shard", "deadlock", "spin", "hold_the_gil", "backtrack", "open_a_dead_mount"),
    *("wait_for_a_tool", "be_stopped", "debug", "receive_from_nobody", "load_a_batch", "exit"),
)


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    while True:
        model(torch.ones(256, 256)).sum().backward()


def straggle():
    """The others are nearly always in all_reduce, and the odd rank never is."""
    while True:
        if rank == odd:
            time.sleep(0.5)
        dist.all_reduce(torch.ones(1))


def rest():
    dist.barrier()
    time.sleep(600)


def work_apart():
    chance = random.Random(rank + odd)
    while True:
        time.sleep(chance.random() / 4)
        time.sleep(chance.random() / 4)
        time.sleep(chance.random() / 4)


def take_turns():
    for step in range(10**9):
        if step % dist.get_world_size() == rank:
            time.sleep(0.3)
        dist.barrier()


HEALTHY = ("train", "straggle", "rest", "work_apart", "take_turns")


def keep_printing(until):
    while not until.wait(0.3):
        print("starting")


if __name__ == "__main__":
    kind, odd, rank = sys.argv[1], int(sys.argv[2]), int(os.environ["RANK"])
    started = threading.Event()
    threading.Thread(target=keep_printing, args=(started,), daemon=True).start()
    if kind == "exit" and rank == odd:
        sys.exit(0)
    import torch
    import torch.distributed as dist

    if kind == "train":
        import torch._dynamo  # or DistributedDataParallel imports it in silence
    if kind == "exit":
        started.set()
    dist.init_process_group("gloo")
    dist.barrier()
    started.set()
    print("met")
    if kind in HEALTHY or rank == odd:
        globals()[kind]()
    dist.all_reduce(torch.ones(1))
