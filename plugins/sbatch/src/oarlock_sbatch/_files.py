"""The programs that a replica is given."""

import functools
from pathlib import Path

_SHIPPED = Path(__file__).with_name("_shipped")
_NEEDED_ON_SLURM = ("main", "job", "start", "output", "real_srun", "signals", "not_found")
_COMMANDS = (
    *("scontrol", "hostname", "module", "ml", "sbatch", "salloc", "scancel", "squeue", "sinfo"),
    *("sacct", "sacctmgr", "sstat", "sbcast", "sattach", "sprio", "sshare", "sreport", "strigger"),
)
# Bash reads this just before the script, after any profile. An alias outlasts a new PATH.
_BASH_ENV = """\
if [ "$OARLOCK_SBATCH_BASH_ENV" ]; then
  BASH_ENV=$OARLOCK_SBATCH_BASH_ENV; . "$BASH_ENV"
else
  unset BASH_ENV
fi
{more}
case $PATH in "$OARLOCK_SBATCH_FILES":*) ;; *) PATH=$OARLOCK_SBATCH_FILES:$PATH ;; esac
shopt -s expand_aliases
for oarlock_name in {names}; do
  alias "$oarlock_name=\\"\\$OARLOCK_SBATCH_FILES\\"/$oarlock_name"
done
unset oarlock_name
command_not_found_handle() {{
  "$OARLOCK_SBATCH_PYTHON" -IS "$OARLOCK_SBATCH_FILES/main.py" not_found "$1"
}}
"""
# A job that is submitted over ssh has not been through a login shell.
_MODULES = """\
if ! command -v module >/dev/null &&
  grep -qE '^[^#]*\\b(module|ml) ' "$OARLOCK_SBATCH_FILES/slurm_script" 2>/dev/null; then
  oarlock_options=${-//[^eu]/}; set +eu
  for oarlock_name in /etc/profile.d/*.sh; do . "$oarlock_name"; done >/dev/null 2>&1
  [ -z "$oarlock_options" ] || set "-$oarlock_options"
fi"""
_FIND_PYTHON = """\
#!/bin/sh
python=$(command -v python3 || command -v python) || {
  echo "oarlock: cannot run this job without python3, 3.6 or later, on the PATH" >&2
  exit 127
}
exec "$python" -IS "$OARLOCK_FILES_DIR/main.py" start "$@"
"""


@functools.cache
def programs(*, on_slurm: bool, bash: bool) -> dict[str, str]:
    """`bash` says that the script's own shell is. Another would drop the functions it exports."""
    shell = "/usr/bin/env bash" if bash else "/bin/sh"

    def program(arguments: str) -> str:
        python = '"$OARLOCK_SBATCH_PYTHON" -IS "$OARLOCK_SBATCH_FILES/main.py"'
        return f'#!{shell}\nexec {python} {arguments} "$@"\n'

    paths = (path for path in sorted(_SHIPPED.glob("*.py")) if path.stem != "__init__")
    files = {
        p.name: p.read_text("utf-8") for p in paths if not on_slurm or p.stem in _NEEDED_ON_SLURM
    }
    if on_slurm:
        bash_env = _BASH_ENV.format(more=_MODULES, names="srun")
        return files | {"srun": program("real_srun"), "bash_env": bash_env}
    return {
        **files,
        **{name: program(f"commands {name}") for name in _COMMANDS},
        "srun": program("srun"),
        "start": _FIND_PYTHON,
        "bash_env": _BASH_ENV.format(more="", names="srun scontrol hostname"),
        "slurm.conf": "Oarlock_is_running_this_script_without_Slurm\n",
    }
