"""What Kubeflow Trainer adds to the bare command `tune run`."""

import re

from oarlock import Resources
from oarlock_manifests._template import Template

_PATHS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")
_ENDPOINT = "--rdzv_endpoint=$(OARLOCK_HOST_WORKER_0):$(OARLOCK_PORT_WORKER_0)"


def complete_command(template: Template, processes: int, runtime: str, own: list[str]) -> None:
    """`runtime` is the runtime's name, which says the model, and `own` is its command."""
    command = [*template.command]
    if command[:2] != ["tune", "run"]:
        return
    arguments = command[2:]
    if any("=" not in word or word.startswith("-") for word in arguments):  # it names a recipe
        # There, each node would wait at an address of its own.
        template.command = [_ENDPOINT if "endpoint=localhost:" in w else w for w in command]
        return
    settings = " ".join(arguments).lower()
    method = "lora" if "model.lora_attn_modules" in settings else "full"
    if "model.quantize_base=true" in settings and "model.use_dora=true" not in settings:
        method = "qlora"
    alone = template.replicas == 1 and 1 in (processes, Resources(template.requests).gpu)
    variant = "_single_device" if alone else ""
    if template.replicas > 1:
        method, variant = "full", "_multinode"
    recipe = f"{method.removeprefix('q')}_finetune_{'single_device' if alone else 'distributed'}"
    family, _, size = re.sub(r"^[^-]*-", "", runtime).partition("-")
    template.command = [
        *("tune", "run", *([] if alone else [_ENDPOINT]), recipe),
        *("--config", f"{family.replace('.', '_')}/{size.upper()}_{method}{variant}"),
        *(word for word in own if word.partition("=")[0] in _PATHS),
        *arguments,
    ]
