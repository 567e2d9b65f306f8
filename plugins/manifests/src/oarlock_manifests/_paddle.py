"""The Paddle operator's PaddleJob, and Paddle's older TrainingJob."""

from oarlock import InputError
from oarlock_manifests._draft import DEFAULT_RESTARTS, MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._frameworks import use_paddle
from oarlock_manifests._references import variable
from oarlock_manifests._template import Template, given, plain

_DEFAULT_IMAGE = "paddlepaddle/paddlecloud-job"
_DOWNWARD = {"NAMESPACE": "metadata.namespace", "POD_NAME": "metadata.name"}
_POD_KEYS = {
    "tolerations": "tolerations",
    "node_selector": "nodeSelector",
    "imagePullSecrets": "imagePullSecrets",
}
_CONTAINER_KEYS = {"liveness_probe": "livenessProbe", "readiness_probe": "readinessProbe"}


def operator_job(draft: Draft, spec: Fields) -> None:
    if "heter" in spec:
        raise InputError("heterogeneous workers cannot be run; remove them", field=spec.at("heter"))
    elastic = spec.number("elastic")
    for key, role in (("ps", "pserver"), ("worker", "worker")):
        if key in spec:
            fields = spec.table(key)
            template = draft.add_role(role, fields, "", known_as=key)
            if template and role == "worker":
                _bounds(template, fields, "requests", "limits")
    if "worker" not in draft.roles:
        raise InputError("is required; nothing would train", field=spec.at("worker"))
    use_paddle(draft)
    servers = "pserver" in draft.roles
    if servers and draft.roles["worker"].bounds:
        draft.options["paddle"] = {"fault_tolerant": True}
    if elastic is not None:
        message = "the job restarts as a whole, and resizes only within worker.requests and limits"
        draft.warn(spec.at("elastic"), message)
    network = spec.choice("intranet", ("PodIP", "Service", "Host"))
    if network == "Host":
        draft.warn(spec.at("intranet"), "Host is left out: replicas use the pod network")
    if spec.number("withGloo") not in (None, 1) and servers:
        draft.warn(spec.at("withGloo"), "is left out: trainers have barriers, and pservers none")
    draft.provide({"PADDLE_TRAINERS": "$(OARLOCK_HOSTS_WORKER)", "TRAINER_PORTS_NUM": "1"})
    if not servers:
        draft.provide({"TRAINING_ROLE": "TRAINER", "PADDLE_PORT": "$(OARLOCK_PORT)"})
        draft.roles["worker"].add_downward("POD_IP", "status.podIP", draft.name)
    for role, template in draft.roles.items():
        template.env["PADDLE_TRAINING_ROLE"] = "PSERVER" if role == "pserver" else "TRAINER"
        if role == "pserver":
            template.env["PADDLE_TRAINER_ID"] = "$(OARLOCK_INDEX)"
        if elastic is not None or (role == "worker" and network == "Service"):
            template.restart = template.restart or "OnFailure"
    draft.set_restarts(None, "restartPolicy", "Never")
    draft.read_clean_policy(spec)
    draft.read_scheduling_policy(spec.table("schedulingPolicy"), can_shrink=not servers)


def _bounds(template: Template, fields: Fields, low_key: str, high_key: str) -> None:
    low = fields.number(low_key, 0, MAX_REPLICAS) or template.replicas
    high = fields.number(high_key, 0, MAX_REPLICAS) or template.replicas
    if low > template.replicas:
        message = f"{low} is above the {template.replicas} replicas; lower it"
        raise InputError(message, field=fields.at(low_key))
    if high < template.replicas:
        message = f"{high} is below the minimum of {template.replicas} replicas; raise it"
        raise InputError(message, field=fields.at(high_key))
    template.bounds = (low, high) if low < high else None


def training_job(draft: Draft, spec: Fields) -> None:
    if "trainer" not in spec:
        raise InputError("is required; nothing would train", field=spec.at("trainer"))
    trainer, pserver = spec.table("trainer"), spec.table("pserver")
    entrypoint, workspace = trainer.text("entrypoint"), trainer.text("workspace")
    passes = max(spec.number("passes") or 1, trainer.number("passes") or 1)
    framework = spec.table("frame_work")
    if framework.choice("name", ("paddle", "tensorflow")) == "tensorflow":
        raise InputError("only paddle can be run; write a TFJob", field=framework.at("name"))
    mode = framework.choice("type", ("local", "nccl2", "multi"))
    local, collective = spec.flag("local_job"), spec.flag("is_nccl")
    local = local or mode == "local"
    wanted = mode == "multi" if mode else not (local or collective)
    if wanted and pserver.rest and pserver.rest.get("min-instance") != 0:
        own = pserver.text("entrypoint")
        if entrypoint and not own:
            draft.warn(pserver.at("entrypoint"), "is unset, so pservers run the trainer's")
        servers = _training_role(draft, "pserver", pserver, own or entrypoint)
        if servers.bounds:
            servers.bounds = None
            draft.warn(pserver.at("max-instance"), "is left out: pservers cannot be elastic")
    elif pserver.hand_over():
        draft.warn(pserver.path, "is left out, as this type of job has no pservers")
    trainers = _training_role(draft, "trainer", trainer, entrypoint)
    if local:
        trainers.replicas, trainers.bounds = 1, None
    if spec.table("master").hand_over():
        draft.warn(spec.at("master"), "is left out: Paddle 3 needs no master and no etcd")
    _share_pod_settings(draft, spec, workspace)
    use_paddle(draft)
    options = draft.options.setdefault("paddle", {})
    options |= {"passes": passes} if passes > 1 else {}
    if spec.flag("fault_tolerant"):
        if "pserver" in draft.roles:
            options["fault_tolerant"] = True
        else:
            draft.keys["max_restarts"] = DEFAULT_RESTARTS
    elif trainers.bounds and "pserver" in draft.roles:
        message = "is above min-instance, which needs fault_tolerant: true"
        raise InputError(message, field=trainer.at("max-instance"))
    _training_variables(draft, spec, entrypoint, workspace)
    notes = spec.table("annotations")
    draft.set_priority(notes.text("priority"), notes.at("priority"))
    if notes.rest.get("walltime") == 0:  # no limit
        notes.discard("walltime")
    draft.set_duration("timeout", notes, "walltime")


def _training_role(draft: Draft, role: str, fields: Fields, entrypoint: str) -> Template:
    replicas = fields.number("min-instance", 1, MAX_REPLICAS) or 1
    template = draft.roles[role] = Template(fields.path, replicas, command=entrypoint.strip())
    _bounds(template, fields, "min-instance", "max-instance")
    template.read_resources(fields.table("resources"))
    for name, path in _DOWNWARD.items():
        template.add_downward(name, path, draft.name)
    template.env |= fields.text_table("envs")
    template.grace = fields.number("grace_period_seconds")
    template.pod = given({key: fields.take(name) for name, key in _POD_KEYS.items()})
    template.main = given({key: fields.take(name) for name, key in _CONTAINER_KEYS.items()})
    if isinstance(secret := template.pod.get("imagePullSecrets"), dict):
        template.pod["imagePullSecrets"] = [secret]
    if template.grace and (command := fields.texts("pre_stop_cmd")):
        template.main["lifecycle"] = {"preStop": {"exec": {"command": command}}}
    fields.discard("replicaSpec")  # what the controller generated from the rest
    return template


def _share_pod_settings(draft: Draft, spec: Fields, workspace: str) -> None:
    image = spec.text("image") or _DEFAULT_IMAGE
    pod = {"volumes": spec.items("volumes"), "schedulerName": spec.text("schedulerName")}
    mounts = spec.items("VolumeMounts") + spec.items("volumeMounts")
    if spec.flag("host_network"):
        draft.warn(spec.at("host_network"), "is left out: replicas use the pod network")
    for template in draft.roles.values():
        template.image = image
        template.pod = plain(template.pod | given(pod), template.path)
        main = given({"volumeMounts": mounts, "workingDir": workspace})
        template.main = plain(template.main | main, template.path)


def _training_variables(draft: Draft, spec: Fields, entrypoint: str, workspace: str) -> None:
    """Those that the Paddle plugin does not set itself. A role's `envs` outrank them."""
    if spec.number("port") is not None:
        draft.warn(spec.at("port"), "is replaced by an allocated port")
    for key in ("ports_num", "ports_num_for_sparse"):
        if (spec.number(key) or 1) > 1:
            draft.warn(spec.at(key), "is left out: each replica has one port")
    first = variable(next(iter(draft.roles)))
    draft.env |= {
        "ENTRY": entrypoint,
        "TOPOLOGY": entrypoint,
        "TRAINER_PACKAGE": workspace,
        "PADDLE_INIT_PORT": f"$(OARLOCK_PORT_{first}_0)",
        "PADDLE_INIT_PORTS_NUM": "1",
        "PADDLE_INIT_PORTS_NUM_FOR_SPARSE": "1",
    }
    if "pserver" not in draft.roles:
        draft.roles["trainer"].add_downward("POD_IP", "status.podIP", draft.name)
    for template in draft.roles.values():
        if "gpu" in template.requests:
            template.env.setdefault("LD_LIBRARY_PATH", "/usr/local/cuda/lib64")
