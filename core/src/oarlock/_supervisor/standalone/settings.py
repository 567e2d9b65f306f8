"""Gives a command its submitter's umask, niceness, CPUs and limits, not the controller's."""

import os
import resource


def apply_settings(umask: int, niceness: int, *cpus: int) -> None:
    os.umask(umask)
    try:
        if cpus:
            os.sched_setaffinity(0, cpus)
    except OSError:
        pass  # a CPU has gone offline
    try:
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    except OSError:
        # Only root can be less nice than the controller.
        os.write(2, f"oarlock: the niceness is {os.nice(0)}, not the submitting shell's\n".encode())


def apply_limits(limits: "dict[str, list[int]]") -> None:
    """`limits` has the soft and the hard one for each name, such as NOFILE."""
    for name, (soft, hard) in limits.items():
        number = getattr(resource, f"RLIMIT_{name}")
        try:
            resource.setrlimit(number, (soft, hard))
        except (OSError, ValueError):  # only root can raise a hard limit
            most = resource.getrlimit(number)[1]
            if exceeds(soft, most):
                note = f"oarlock: the limit {name} is {most}, less than the submitting shell's\n"
                os.write(2, note.encode())
            try:
                resource.setrlimit(number, (most if exceeds(soft, most) else soft, most))
            except (OSError, ValueError):
                pass


def own_limits() -> "dict[str, tuple[int, int]]":
    names = (name for name in dir(resource) if name.startswith("RLIMIT_"))
    return {name[7:]: resource.getrlimit(getattr(resource, name)) for name in names}


def exceeds(limit: int, other: int) -> bool:
    return other != resource.RLIM_INFINITY and (limit == resource.RLIM_INFINITY or limit > other)
