"""The supervisor's hooks that run a job's `setup` before its command."""

import shlex

from oarlock_kubernetes._inside_scripts import ENVIRONMENT
from oarlock_kubernetes._output_scripts import NOTE_PREFIX

FAILED_NOTE = "setup failed"

# One shell runs both, so the command has the variables and the folder that the setup left.
# In a function, so that sourced scripts do not get the command as their arguments.
# The job's start-up code is for its own Pythons, and not for conda's or pip's.
_WRAPPER = f"""\
eval "oarlock_setup() {{ :
$1
}}" || exit
shift
if [ "$OARLOCK_STARTUP_DIR" ]; then
  PYTHONPATH=${{PYTHONPATH#"$OARLOCK_STARTUP_DIR"}}; PYTHONPATH=${{PYTHONPATH#:}}
  [ "$PYTHONPATH" ] || unset PYTHONPATH
fi
set -e; oarlock_setup </dev/null; set +eaux
[ -z "$OARLOCK_STARTUP_DIR" ] ||
  export PYTHONPATH="$OARLOCK_STARTUP_DIR${{PYTHONPATH:+:$PYTHONPATH}}"
(umask 077; to={ENVIRONMENT}; /bin/sh -c "export -p" >$to.new; command -p mv $to.new $to)
command -v "$1" >/dev/null || {{ echo "oarlock: cannot run $1: not found after setup"; exit 127; }}
exec "$@"
"""


def hooks(setup: str) -> str:
    """A setup that exits with 0 before the command has run is a failure too."""
    return f"""\
set -- -c {shlex.quote(_WRAPPER)} setup {shlex.quote(setup)} "$@"
if command -v bash >/dev/null; then set -- bash --norc "$@"; else set -- /bin/sh "$@"; fi
oarlock_check_setup() {{
  [ ! -e {ENVIRONMENT} ] || return
  printf '\\n{NOTE_PREFIX}{FAILED_NOTE}\\n' >>"$oarlock_log"
  [ $code = 0 ] || return
  echo "oarlock: the setup exited before the command could run"; code=1
}}
"""
