"""Stands in for a forked rank: it passes on signals, and ends as the rank did."""

import _socket
import fcntl
import marshal
import os
import sys
import time
from typing import Any, NoReturn

from oarlock_inspect._preload.choice import SEEN, SETTINGS, Program, read_proc
from oarlock_inspect._preload.messages import (
    MAX_DESCRIPTORS,
    PARENT_VARIABLE,
    STACK_SIGNAL,
    connect,
    name_process,
    receive,
    say,
    send_descriptors,
    send_request,
    tell,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal

# Given by `source`.
PARENT_SOURCE: str
STARTUP_FILE: str

# A rank's own variables, which the parent does not get. Ranks share one if all the rest are equal.
_OWN_NAMES = (
    *(b"RANK", b"LOCAL_RANK", b"NODE_RANK", b"GROUP_RANK", b"ROLE_RANK", b"CROSS_RANK"),
    *(b"WORLD_SIZE", b"LOCAL_WORLD_SIZE", b"GROUP_WORLD_SIZE", b"ROLE_WORLD_SIZE"),
    *(b"MASTER_ADDR", b"MASTER_PORT", b"PADDLE_RANK_IN_NODE"),
    *(b"_", b"SHLVL", b"OLDPWD", b"TF_CONFIG", b"POD_IP", b"TRAINING_ROLE", b"ROLE_NAME"),
    *(b"LOCAL_SIZE", b"CROSS_SIZE", b"COLLECTIVE_MASTER_IP", b"JAX_PROCESS_ID", b"RAY_ADDRESS"),
    *(b"JAX_NUM_PROCESSES", b"JAX_LOCAL_DEVICE_IDS", b"PADDLE_PORT", b"PADDLE_ROLE"),
)
_OWN_PREFIXES = (
    *(b"OARLOCK_", b"PET_", b"TORCHELASTIC_", b"OMPI_", b"PMI_", b"PMIX_", b"DMLC_"),
    *(b"PADDLE_TRAINER", b"PADDLE_CURRENT", b"PADDLE_MASTER", b"PADDLE_GLOBAL", b"PADDLE_LOCAL"),
    *(b"PADDLE_PSERVER", b"PADDLE_GLOO", b"PADDLE_WORLD", b"FLAGS_selected_", b"JAX_COORDINATOR"),
)
_JOBS_OWN = (b"OARLOCK_HOME", b"OARLOCK_JOB_ID", b"OARLOCK_OUTPUT_DIR", b"OARLOCK_INPUT_DIR")
_GPUS = (b"CUDA_VISIBLE_DEVICES", b"HIP_VISIBLE_DEVICES", b"ROCR_VISIBLE_DEVICES")
_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_BOOTSTRAP = "exec(__import__('os').environ.pop('OARLOCK_PRELOAD_SOURCE'), {})"
_MAX_TRIES = 20
_SLOW_IMPORT_SECONDS = 3.0


def stand_in(program: Program) -> None:
    """Returns only if this Python is to run the program itself."""
    interrupt = signal.getsignal(signal.SIGINT)
    if callable(interrupt):  # an exception here would be a fatal error of Python's start
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        Stub(program).run()
    except OSError as error:
        say(f"oarlock: this Python runs without preload: {error}")
    if callable(interrupt):
        signal.signal(signal.SIGINT, interrupt)


class Stub:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._fds = [fd for fd in sorted(map(int, os.listdir("/proc/self/fd"))) if _inherited(fd)]
        if len(self._fds) > MAX_DESCRIPTORS:
            raise OSError("it has inherited too many open files")
        self._common, self._own = _variables()
        self._supervisor = _supervisor()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        redundant = "-u" if os.environ.get("PYTHONUNBUFFERED") else ""
        self._flags = [flag for flag in program.flags if flag != redundant]

    def run(self) -> NoReturn:
        name, program = f"preload {self._key()}", self._program
        request = {
            **{key: getattr(program, key) for key in ("words", "kind", "target", "arguments")},
            "variables": self._own,
            "fds": self._fds,
            "cpus": os.sched_getaffinity(0),
            "ignored": [n for n in range(1, signal.NSIG) if signal.getsignal(n) == signal.SIG_IGN],
            "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
            "leads": (os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()),
            "name": read_proc("self/comm").rstrip(b"\n"),
            "startup": STARTUP_FILE,  # noqa: F821
            "supervisor": self._supervisor,
        }
        for tries in range(_MAX_TRIES):
            connection = connect(name) or self._start_parent(name)
            if not connection:
                time.sleep(0.002 * tries)  # another stub has bound it, and is about to listen
                continue
            try:
                send_request(connection, request, self._fds)
            except ConnectionError:
                pass
            # Nothing runs until we answer, so a parent that ends meanwhile costs only a try.
            if _waiting_for_preload(connection, 1):
                self._follow(connection)
            connection.close()
        raise OSError("no process with the modules answered")

    def _key(self) -> str:
        """Everything that decides what importing does, and that a fork cannot change."""
        try:
            from _blake2 import blake2s
        except ImportError:
            from hashlib import sha256 as blake2s  # type: ignore[assignment]
        cpus = sorted(os.sched_getaffinity(0))
        replica = [os.environ.get(f"OARLOCK_{name}") for name in ("ROLE", "INDEX", "ATTEMPT")]
        namespaces, user, groups = _surroundings("self")
        # Slurm gives each task a cgroup. What matters is which devices that lets it open.
        groups = [line.partition(b"/task_")[0] for line in groups]
        devices = [name for name in sorted(os.listdir("/dev")) if name.startswith("nvidia")]
        outputs = [(os.isatty(fd), os.fstat(fd).st_mode >> 12) for fd in (1, 2)]
        facts = (
            (SETTINGS["modules"], sys.executable, self._flags, self._program.first_path()),
            (sorted(self._common.items()), os.getcwd(), os.stat(".").st_ino, self._umask),
            (self._fds, outputs, os.nice(0), read_proc("self/limits")),
            (namespaces, user, groups, [os.access(f"/dev/{one}", os.W_OK) for one in devices]),
            cpus if any(map(os.environ.get, _BINDING)) else len(cpus),
            None if self._supervisor else replica,
        )
        return blake2s(ascii(facts).encode()).hexdigest()

    def _start_parent(self, name: str) -> "_socket.socket | None":
        """Whoever binds the socket starts it, and reports what goes wrong in its imports."""
        listener = _socket.socket(_socket.AF_UNIX)
        try:
            listener.bind(f"\0oarlock-{name}")
        except OSError:
            listener.close()
            return None
        ours, theirs = _socket.socketpair()
        try:
            try:
                listener.listen(4096)
                self._spawn([theirs.fileno(), 1, 2, listener.fileno()])
            finally:
                listener.close()
                theirs.close()
            self._await_imports(ours)
        finally:
            ours.close()
        return connect(name)

    def _spawn(self, fds: "list[int]") -> None:
        settings = {
            **SETTINGS,
            "path": self._program.first_path(),
            "fds": self._fds,
            "shared": bool(self._supervisor),
        }
        # By this it is found if the replica's supervisor is lost. A shared one gets the job's.
        marker = b"" if self._supervisor else b"OARLOCK_REPLICA_ID"
        env = {
            **self._common,
            **{name: value for name, value in self._own.items() if name == marker},
            PARENT_VARIABLE.encode(): marshal.dumps(settings).hex().encode(),
            b"OARLOCK_PRELOAD_SOURCE": PARENT_SOURCE.encode(),  # noqa: F821
        }
        # The blanks are for each rank to write its own command line over.
        blanks = " " * min(1 << 16, 256 + 2 * len(read_proc("self/cmdline")))
        words = (sys.executable, *self._flags, "-c", _BOOTSTRAP, blanks)
        command = [*map(os.fsencode, words)]
        if not self._supervisor:
            return _spawn_here(command, env, fds)
        starter = connect(f"start {self._supervisor}")
        if not starter:
            raise OSError("its supervisor does not answer")
        send_descriptors(starter, b"+", fds)
        starter.sendall(marshal.dumps((os.getcwdb(), self._umask, command, env), 4))
        starter.shutdown(_socket.SHUT_WR)
        receive(starter)
        return starter.close()

    def _await_imports(self, parent: _socket.socket) -> None:
        """It says its pid, each module as it begins, and then +, or ? or ! and a complaint."""
        began, heard = time.monotonic(), b""

        def stopped(number: int, _: Any) -> None:
            if time.monotonic() - began > _SLOW_IMPORT_SECONDS:
                say("oarlock: stopped while the preload modules were being imported")
                for pid in heard.split()[:1]:
                    os.kill(int(pid), STACK_SIGNAL)
                    time.sleep(0.2)
            _die_of(number)

        before = signal.getsignal(signal.SIGTERM)
        if before == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, stopped)
        for data in iter(lambda: _waiting_for_preload(parent, 4096), b""):
            heard += data
            if heard.endswith(b"\n") and heard.split(b"\n")[-2][:1] in b"+?!":
                break
        signal.signal(signal.SIGTERM, before)
        last = ["its modules", *heard.decode("utf-8", "replace").split("\n")[1:-1]][-1]
        if last[0] == "?" and not self._program.named:  # perhaps a helper, in another environment
            raise OSError(last[1:])
        if last != "+":
            died = f"cannot preload {last}: Python crashed or was killed during the import"
            say(f"ImportError: {last[1:] if last[0] in '?!' else died}")
            os._exit(1)

    def _follow(self, reaper: _socket.socket) -> NoReturn:
        """It blocks signals and has no handlers, so a warning for the rank never comes twice."""
        every = set(range(1, signal.NSIG)) - {32, 33}  # those are the C library's
        signal.pthread_sigmask(signal.SIG_BLOCK, every)
        name_process(b"oarlock-stub")
        for fd in self._fds[3:]:
            os.close(fd)
        fcntl.fcntl(reaper.fileno(), fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(reaper.fileno(), fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        tell(reaper, b"\0")
        while True:
            try:
                status = receive(reaper)
                break
            except BlockingIOError:
                number = signal.sigwait(every)
                if number not in (signal.SIGIO, signal.SIGCHLD):
                    tell(reaper, bytes([number]))
        if not status:
            say("oarlock: the process that looked after this forked Python was killed")
            _die_of(signal.SIGKILL)
        if os.WIFSIGNALED(int(status)):
            _die_of(os.WTERMSIG(int(status)))
        os._exit(os.WEXITSTATUS(int(status)))


def _waiting_for_preload(connection: _socket.socket, size: int) -> bytes:
    """As `receive`, under a name that makes sense in a stall's verdict."""
    try:
        return connection.recv(size)
    except ConnectionError:
        return b""


def _inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _variables() -> "tuple[dict[bytes, bytes], dict[bytes, bytes]]":
    """Those for the parent, and the rank's own. As they were before any start-up code ran."""
    entries = (entry.partition(b"=") for entry in read_proc("self/environ").split(b"\0"))
    common: dict[bytes, bytes] = {}
    own: dict[bytes, bytes] = {}
    for name, _, value in entries:
        is_own = (
            name in _OWN_NAMES
            or (name.startswith(_OWN_PREFIXES) and name not in _JOBS_OWN)
            or (name in (*_GPUS, b"GPU_DEVICE_ORDINAL") and value)
        )
        if name:
            (own if is_own else common).setdefault(name, value)
    own[SEEN.encode()] = os.environb[SEEN.encode()]
    # The start-up code differs between replicas and attempts, so each rank runs its own.
    own[b"PYTHONPATH"] = common.pop(b"PYTHONPATH", b"")
    startup = os.path.dirname(os.fsencode(STARTUP_FILE))  # noqa: F821
    paths = [path for path in own[b"PYTHONPATH"].split(b":") if os.path.abspath(path) != startup]
    if paths:
        common[b"PYTHONPATH"] = b":".join(paths)
    return common, own


def _surroundings(pid: str) -> "tuple[list[str], list[bytes], list[bytes]]":
    kinds = sorted({"mnt", "net", "pid", "user", "ipc"}.intersection(os.listdir("/proc/self/ns")))
    status = read_proc(f"{pid}/status").split(b"\n")
    user = [line for line in status if line.startswith((b"Uid", b"Gid", b"Groups"))]
    namespaces = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in kinds]
    return namespaces, user, read_proc(f"{pid}/cgroup").split(b"\n")


def _supervisor() -> str:
    """Its address, unless there is none or a container lies between it and us."""
    address = os.environ.get("OARLOCK_SUPERVISOR", "")
    try:
        pid, namespace, _ = address.split()
        own = _surroundings("self")
        return address if namespace in own[0] and _surroundings(pid) == own else ""
    except (OSError, ValueError):
        return ""


def _spawn_here(command: "list[bytes]", env: "dict[bytes, bytes]", fds: "list[int]") -> None:
    """In the replica's tree, but as no child of ours, since it serves the other ranks too."""
    middle = os.fork()
    if middle:
        os.waitpid(middle, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(fds)) for fd in fds]
            for fd in filter(_inherited, map(int, os.listdir("/proc/self/fd"))):
                os.set_inheritable(fd, False)
            for number, fd in enumerate(moved):
                os.dup2(fd, number)
            os.execve(command[0], command, env)
    finally:
        os._exit(0)


def _die_of(number: int) -> NoReturn:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or ours would replace the rank's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    os._exit(128 + number)
