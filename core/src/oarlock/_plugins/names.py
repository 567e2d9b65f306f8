"""Names that are known without loading any plugin."""

# By the module of `_client.local` that has them.
VERBS_BY_MODULE = {
    "submitting": "validate dry_run submit rerun",
    "reading": "list status attempts events logs read_log follow wait outputs sweep sweeps",
    "files": "read_files",
    "changing": "stop abandon suspend resume scale update delete",
    "queues": "queues.list queues.create queues.update queues.open queues.close queues.delete",
    "installation": "nodes plugins schema",
    "doctor": "doctor",
    "forecasts": "forecast history",
}
BUILT_IN_VERBS = {verb: name for name, verbs in VERBS_BY_MODULE.items() for verb in verbs.split()}

# What each of Oarlock's own plugins provides, for an installation that lacks it.
_PROVIDED = {
    "admin": ("command usage", "command backup"),
    "experiments": ("sweeper sweep", "command results", "command cp", "command rerun"),
    "extender": (
        *("command extender", "policy extender", "policy gpu-binpack", "policy gpu-cap"),
        "policy protect-gpu-nodes",
    ),
    "inspect": ("command exec", "command top", "command stack", "command attach", "plugin inspect"),
    "kubernetes": ("runtime type kubernetes", "plugin kubernetes"),
    "kueue": (
        *("gang scheduler kueue", "plugin kueue"),
        *("gang scheduler coscheduling", "plugin coscheduling"),
    ),
    "manifests": ("command convert", "reader manifests", "reader sbatch"),
    "mpi": ("framework mpi", "plugin mpi"),
    "notify": ("plugin notify",),
    "paddle": ("framework paddle", "plugin paddle"),
    "placement": (
        "gang scheduler placement",
        "plugin placement",
        "command place",
        "command history",
    ),
    "pytorch": ("framework pytorch", "plugin pytorch"),
    "ray": ("framework ray", "plugin ray"),
    "sbatch": ("framework sbatch", "plugin sbatch"),
    "server": ("command serve", "command token", "plugin server"),
    "slurm": ("runtime type slurm", "plugin slurm"),
    "volcano_gang": ("gang scheduler volcano", "queue plugin volcano", "plugin volcano"),
}


def how_to_install(noun: str, name: str) -> str:
    """Empty unless one of Oarlock's own plugins provides it."""
    for folder, provided in _PROVIDED.items():
        if f"{noun} {name.lower()}" in provided:
            return f"in Oarlock's source folder, run pip install ./plugins/{folder}"
    return ""
