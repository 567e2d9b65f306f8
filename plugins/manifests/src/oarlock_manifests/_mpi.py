"""MPIJob, and what it shares with a TrainJob that uses MPI."""

import json
import re
from posixpath import basename

from oarlock import InputError
from oarlock_manifests._batch import BACKOFF_LIMIT
from oarlock_manifests._draft import Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import at_most_one, use_framework
from oarlock_manifests._kubeflow import read_roles, read_run_policy
from oarlock_manifests._references import text_of
from oarlock_manifests._template import PROBES, Template

# A step that only serves sshd, or only keeps a worker alive.
_IDLE = (
    r"(?:(?:exec|sudo) +){0,2}(?:(?:[\w/]{0,40}/)?sshd|service sshd? (?:re)?start|ssh-keygen -A"
    r"|/etc/init\.d/ssh (?:re)?start|mkdir -p (?:/var)?/run/sshd/?|tail -f /dev/null"
    r"|sleep (?:inf|infinity|[0-9]{4,12}s?|[0-9]{1,9}[dh]))(?![^\s;&|])(?:\\\n|>&|[^;&|\n#])*+"
)
_IDLE_STEP = re.compile(rf"(^|[;&|\n]|\bthen |\belse )([ \t]{{0,80}}+){_IDLE}")
# Whatever comes last keeps the worker alive, so a wait of any kind is idle there.
_LAST_WAIT = re.compile(
    r"(^|[;&|\n])([ \t]{0,80}+)(?:exec +)?(?:sleep \S++|tail +-\w*[fF]\b[^;&|\n]{0,200}+"
    r"|(?:while|until) [^;\n]{1,200}+[;\s]++do\s++sleep [^\s;]++[;\s]++done)[;\s]*+\Z"
)
_ENDS_IDLE = re.compile(r"\b(?:true|wait)\b(?:\bfi\b|#.*|[\s;&)}])*+\Z")
_NOTHING = re.compile(r"(?:true|wait|set -\w+|trap : [A-Z ]+|#.*|[\s;&|])*+")
_PROGRAMS = re.compile(r"mpi(run|exec)[\w.]*|horovodrun|deepspeed|(ba)?sh|python[0-9.]*")


def mpi_job(draft: Draft, spec: Fields) -> None:
    v2 = draft.version.startswith("v2")
    specs = Fields(spec.rest.get("mpiReplicaSpecs"), spec.at("mpiReplicaSpecs"))
    if (
        v2
        and "Worker" in specs
        and "replicas" not in Fields(specs.rest["Worker"], specs.at("Worker"))
    ):
        spec.rest["mpiReplicaSpecs"] = specs.rest | {
            "Worker": specs.rest["Worker"] | {"replicas": 0}
        }
    roles = {"Launcher": "launcher", "Worker": "worker"}
    read_roles(draft, spec, "mpiReplicaSpecs", spec.text("mainContainer"), roles)
    if "launcher" not in draft.roles:
        raise InputError("is required; add it", field=specs.at("Launcher"))
    at_most_one(draft, "launcher")
    if v2:  # the launcher is a Job, which is retried whatever its pod's policy
        for template in draft.roles.values():
            template.restart = "OnFailure"
    read_run_policy(draft, spec, "Never", BACKOFF_LIMIT if v2 else None, can_shrink=False)
    spec.discard("sshAuthMountPath", "launcherCreationPolicy")  # it always waits, and needs no keys
    for role, template in draft.roles.items():
        template.env.setdefault("K_MPI_JOB_ROLE", role)
    use_mpi(
        draft,
        spec.number("slotsPerWorker", 0, 1024) or 1,
        spec.choice("mpiImplementation", ("OpenMPI", "MPICH", "Intel")),
        launcher_trains=spec.flag("runLauncherAsWorker"),
    )


def use_mpi(draft: Draft, slots: int, implementation: str, *, launcher_trains: bool) -> None:
    """For the role `launcher`, and `worker` if there is one."""
    launcher, worker = draft.roles["launcher"], draft.roles.get("worker")
    options = draft.options["mpi"] = {}
    if implementation == "Intel":
        options["implementation"] = "mpich"
        draft.warn("mpiImplementation", "Intel MPI is started as MPICH is, and is not tested")
    _launch(draft, launcher)
    if worker and _without_sshd(draft, worker):
        options["worker_command"] = "before"
    if worker is None or (launcher_trains and _alike(launcher, worker)):
        launcher.replicas += worker.replicas if worker else 0
        draft.roles = {"worker": (worker := launcher)}
        options["run"] = "once"
    elif launcher_trains:
        options["launcher_is_worker"] = True
    if slots > 1:
        worker.keys["processes"] = slots
    use_framework(draft, "mpi")


def _launch(draft: Draft, launcher: Template) -> None:
    _arguments_as_command(draft, launcher)
    if not launcher.command:
        draft.warn(launcher.path, "has no command, which an mpi job needs; add the image's own")
    # The operator's host file and keys are not there, and the launcher waits for its hosts anyway.
    for field, container in [*launcher.other_containers()]:
        if "/etc/mpi" not in text_of(container):
            continue
        if container in launcher.sidecars:
            draft.warn(field, "uses /etc/mpi, which only the main container gets")
        else:
            launcher.pod["initContainers"].remove(container)
            draft.warn(field, "is left out: it reads /etc/mpi, and Oarlock waits for the hosts")


def _arguments_as_command(draft: Draft, template: Template) -> None:
    """Such an image's entrypoint only waits for the hosts, and then runs its arguments."""
    arguments = template.main.get("args")
    if arguments and _PROGRAMS.fullmatch(basename(arguments[0])):
        template.command = template.main.pop("args")
        draft.warn(
            f"{template.path}: args", "are run as the command, without the image's entrypoint"
        )


def _without_sshd(draft: Draft, worker: Template) -> bool:
    """Returns whether what is left of its command prepares the worker, and then ends."""
    _arguments_as_command(draft, worker)
    for probe in PROBES:
        if re.search("tcpSocket|ssh", json.dumps(worker.main.get(probe))):
            del worker.main[probe]
            draft.warn(f"{worker.path}: {probe}", "is left out, as no sshd is started")
    words, prepares = [*(worker.command or worker.main.get("args", ()))], False
    if not words:
        return False
    is_script = len(words) > 2 and re.fullmatch(r"-\w*c\w*", words[-2])
    rest = _IDLE_STEP.sub(r"\1\2true ", text := words[-1] if is_script else " ".join(words))
    if rest == text and not any(word.endswith("/sshd") for word in words):  # behind a wrapper
        draft.warn(f"{worker.path}: command", "runs beside the ranks, which need no sshd")
        return False
    worker.main.pop("args", None)
    worker.command = []
    if is_script and rest != text and not _NOTHING.fullmatch(rest := _without_last_wait(rest)):
        worker.command = [*words[:-1], rest]
        loops = re.search(r"\bwhile +(true|:|\[ +(1|true) +\]|sleep)", rest)
        prepares = not loops and bool(_ENDS_IDLE.search(rest))
        if not prepares:
            draft.warn(f"{worker.path}: command", "may never end, so the ranks do not wait for it")
    if "ssh" in text:
        draft.warn(f"{worker.path}: command", "its sshd is left out, as Oarlock starts the ranks")
    return prepares


def _without_last_wait(script: str) -> str:
    return _LAST_WAIT.sub(r"\1\2true ", script)


def _alike(launcher: Template, worker: Template) -> bool:
    """Whether the launcher's pod will do for the workers too."""
    text = " ".join([launcher.words, *launcher.env.values()])
    # As one role, its pods would have other numbers and roles than the command counts on.
    if worker.words or re.search(r"K_MPI_JOB_ROLE|-worker-[0-9]|-launcher\b|OARLOCK_HOST_", text):
        return False
    shared = {name: value for name, value in worker.env.items() if name != "K_MPI_JOB_ROLE"}
    same = [(t.image, t.requests, t.limits, t.patch()) for t in (launcher, worker)]
    return shared.items() <= launcher.env.items() and same[0] == same[1]
