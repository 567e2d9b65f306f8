"""Records and FIFOs: how supervisors and the host talk."""

import errno
import fcntl
import os
import select
import time

_READ_PAUSES_MS = (1, 2, 5, 10, *[50] * 200)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_record(path: str, *fields: object) -> None:
    """Replace the file atomically."""
    temporary = f"{path}.{os.getpid()}"
    with open(temporary, "wb", buffering=0) as file:
        file.write(" ".join(map(str, fields)).encode())
    os.rename(temporary, path)


def try_record(path: str, *fields: object) -> bool:
    """False if the disk is full, or the folder is being deleted."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_record(path, *fields)
    except OSError as error:
        if error.errno not in (*_DISK_FULL, errno.ENOENT):
            raise
        return False
    return True


def insist_on_record(path: str, *fields: object) -> None:
    """Wait for space on the disk: without its record, a run that succeeded would count as lost."""
    while not try_record(path, *fields):
        time.sleep(0.25)


def write_files(folder: str, texts: "dict[str, str]") -> None:
    """For this user alone. One that starts with `#!` is executable."""
    os.makedirs(folder, 0o700, exist_ok=True)
    for name, text in texts.items():
        with open(f"{folder}/{name}", "wb") as file:
            os.fchmod(file.fileno(), 0o700 if text.startswith("#!") else 0o600)
            file.write(text.encode("utf-8", "surrogateescape"))


def write_environment(folder: str, env: "dict[str, str]") -> None:
    """As `env -0` prints it. The process's own copy may be overwritten, as by setproctitle."""
    try:
        fd = os.open(f"{folder}/environ", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        with open(fd, "wb") as file:
            file.write(os.fsencode("".join(f"{name}={value}\0" for name, value in env.items())))
    except OSError:
        pass  # only `exec` needs it


def send(fifo: str, message: bytes) -> bool:
    """Write to a FIFO without blocking. False if nobody is reading it."""
    try:
        fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        os.write(fd, message)
    except BlockingIOError:
        pass  # its reader is behind, and will resync
    except BrokenPipeError:
        return False
    finally:
        os.close(fd)
    return True


def was_read(fifo: str) -> bool:
    """False if its reader goes without emptying it: a killed one holds it open for a while."""
    import termios

    try:
        fd = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    abandoned = select.poll()
    abandoned.register(fd, 0)  # only errors, which mean that it has no reader
    try:
        for pause_ms in _READ_PAUSES_MS:
            if not any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
                break
            if abandoned.poll(pause_ms):
                return False
    finally:
        os.close(fd)
    return True


def open_fifo(path: str) -> int:
    """The reading end, opened so that it never sees end of file."""
    try:
        os.mkfifo(path, 0o600)
    except FileExistsError:
        pass
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def take_claim(folder: str) -> bool:
    """True for exactly one caller, ever."""
    try:
        os.close(os.open(f"{folder}/claim", os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True
