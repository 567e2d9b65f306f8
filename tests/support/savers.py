"""A program that saves on TERM, and the commands that people wrap one in."""

# Like a rank with a DataLoader, it cannot save without its helper.
SAVER = """
import os, signal, subprocess, sys, time
terms = []
signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
helper = subprocess.Popen(["sleep", "600"])
print("up", flush=True)
while not terms:
    time.sleep(0.01)
time.sleep(0.5)
print(f"saved after {len(terms)} TERM" if helper.poll() is None else "lost its helper", flush=True)
"""
SAVED = "up\nsaved after 1 TERM\n"
_RUN = 'python3 -c "$SAVER"'
WRAPPERS = {
    "alone": f"exec {_RUN}",
    "then another command": f"{_RUN}; echo next",
    "in a pipeline": f"{_RUN} | cat",
    "under a trap": f"trap : TERM; {_RUN}",
    "forwarded by a trap": f"trap 'kill $p; wait $p' TERM; {_RUN} & p=$!; wait $p",
    "behind a trap that keeps it": f"trap : TERM; {_RUN} & wait; wait",
    "in the background": f"{_RUN} & wait",
}
