"""A script that tries to outlive its job. It ends once a file named `go` exists."""

# Leaves behind a grandchild in another session, with no variables, that ignores TERM.
ESCAPEE = """
import os, signal, time
if not os.fork():
    os.setsid()
    if not os.fork():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), flush=True)
        os.execve("/bin/sleep", ["sleep", "600"], {})
    os._exit(0)
while not os.path.exists("go"):
    time.sleep(0.01)
"""
