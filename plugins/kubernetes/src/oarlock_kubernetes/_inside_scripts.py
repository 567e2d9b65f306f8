"""The shell that measures, warns and feeds a pod's command, and that runs others beside it.

The first scripts are hooks of the supervisor, and follow the settings that they read. They need
only /proc and tools that BusyBox has too. See `_inside_pods`.
"""

from oarlock_kubernetes._names import RUN_DIR

USAGE_PREFIX = "oarlock-usage: "
TAKEN_CODE = 75
MONITOR = "oarlock-monitor"
# The variables that a `setup` has left, once it has succeeded.
ENVIRONMENT = f"{RUN_DIR}/environment"

# The usage is the first line of the termination log, in microseconds and bytes. It is overwritten
# in place, so it takes no more room as time passes, and is there even if the container is killed.
# The kernel's own peak would count the page cache.
_USAGE = f"""\
oarlock_cgroup() {{
  while IFS=: read -r _ controllers path; do
    case ,$controllers, in ,, | *,$1,*) ;; *) continue ;; esac
    for folder in "/sys/fs/cgroup/$controllers$path" "/sys/fs/cgroup/$controllers"; do
      while read -r member; do
        [ "$member" = $$ ] && for file in $2; do [ -r "$folder/$file" ] && return; done
      done <"$folder/cgroup.procs"
    done
  done </proc/self/cgroup
  return 1
}}
oarlock_find_meters() {{
  memory= cpu=
  oarlock_cgroup memory memory.stat && memory=$folder/$file
  oarlock_cgroup cpuacct 'cpuacct.usage cpu.stat' && cpu=$folder/$file
}}
oarlock_usage() {{ printf '{USAGE_PREFIX}%-16s %-16s\\n' "$1" "$2"; }}
oarlock_sample() {{
  [ "$memory" ] && [ "$cpu" ] && read -r key _ peak <"$oarlock_log" || return
  [ "$key " = '{USAGE_PREFIX}' ] || return
  held=0
  while read -r key value; do
    case $key in anon | rss) held=$((held + value)) ;; shmem) held=$((held + value)); break ;; esac
  done <"$memory"
  read -r key value <"$cpu" || return
  oarlock_usage "${{value:-$((key / 1000))}}" $((held > ${{peak:-0}} ? held : peak)) \\
    1<>"$oarlock_log"
}}
oarlock_begin() {{
  [ ! -w "$oarlock_log" ] || oarlock_usage >>"$oarlock_log"
  oarlock_input
  (
    trap '' HUP TERM USR1 USR2
    printf {MONITOR} >/proc/self/comm; read -r oarlock_helpers _ </proc/self/stat
    oarlock_find_meters
    for pause in 0.1 0.2 0.3 0.4; do sleep $pause; oarlock_sample; done
    while sleep $oarlock_period || [ $? -gt 128 ]; do oarlock_sample; oarlock_warn_if_due; done
  ) 5>&2 >/dev/null 2>&1 6<&- 9>&- &
  oarlock_helpers="$oarlock_helpers $!"
  oarlock_start_relay
}}
oarlock_end() {{
  oarlock_check_input
  oarlock_end_relay
  oarlock_check_setup
  kill -s KILL $oarlock_helpers; wait $oarlock_helpers
  (oarlock_find_meters; oarlock_sample)
}} 2>/dev/null
"""
HOOKS = f"""\
oarlock_helpers= oarlock_period=2
oarlock_input() {{ :; }}; oarlock_check_input() {{ :; }}; oarlock_check_setup() {{ :; }}
oarlock_warn_if_due() {{ :; }}; oarlock_warn_first() {{ :; }}
{_USAGE}"""

# The signal would kill a process with no handler, so those get none. Nor does a data loader's
# worker, which has only inherited its handler, or a bash with a trap on EXIT, which catches every
# signal (VTALRM too) only to die of it. Each is judged once, as a worker may outlive its parent.
# The timeout counts from when the node accepted the pod, and that is when its folder was made.
# A TERM is taken for an eviction, unless the timeout has passed or the host has said otherwise.
WARNING = f"""\
oarlock_period=1 oarlock_seen= oarlock_warned= oarlock_tried=
oarlock_accepted=$(stat -c %Y {RUN_DIR} 2>/dev/null || date +%s)
oarlock_is_past() {{ [ "$1" ] && [ "$(date +%s)" -ge $((oarlock_accepted + $1)) ]; }}
oarlock_descends() {{
  until [ $1 = $$ ]; do
    case " $oarlock_helpers " in *" $1 "*) return 1 ;; esac
    case $parents in *" $1:"*) up=${{parents#*" $1:"}}; set -- ${{up%% *}} ;; *) return 1 ;; esac
  done
}}
oarlock_is_around_a_handler() {{
  case $(readlink /proc/$1/exe) in */sh | */[bd]ash | */[akz]sh | */busybox) ;; *) return 1 ;; esac
  for inner in $handlers; do
    up=${{inner%:*}}
    while case $parents in *" $up:"*) ;; *) false ;; esac; do
      up=${{parents#*" $up:"}}; up=${{up%% *}}
      [ $up = $1 ] && return
    done
  done
  return 1
}}
oarlock_warn() {{
  parents= handlers=
  for stat in /proc/[0-9]*/stat; do
    read -r line <$stat || continue
    pid=${{line%% *}}; set -- ${{line##*) }}; parents="$parents $pid:$2"
    [ $pid != $$ ] && [ $((${{32}} >> (oarlock_number - 1) & 1)) = 1 ] || continue
    [ $((${{32}} >> 25 & 1)) = 1 ] && case $(readlink /proc/$pid/exe) in
      */sh | */[bd]ash | */[akz]sh | */busybox) continue ;; esac
    handlers="$handlers $pid:$(($7 & 64 ? $2 : 0))"
  done
  for handler in $handlers; do
    pid=${{handler%:*}}
    case "$oarlock_seen " in *" $pid "*) continue ;; esac
    oarlock_seen="$oarlock_seen $pid"
    case $handlers in *" ${{handler#*:}}:"*) continue ;; esac
    oarlock_is_around_a_handler $pid && continue
    oarlock_descends $pid && kill -s $oarlock_signal $pid && oarlock_warned=1
  done
  [ "$oarlock_warned$oarlock_tried" ] ||
    echo "oarlock: no process handles the warn_signal $oarlock_signal" >&5
  oarlock_tried=1
  [ "$oarlock_warned" ]
}}
oarlock_warn_if_due() {{
  [ ! -e {RUN_DIR}/stopping ] && oarlock_is_past "$oarlock_warn_at" && oarlock_warn
}}
oarlock_warn_first() {{
  true >{RUN_DIR}/stopping
  [ -e {RUN_DIR}/plain ] || oarlock_is_past "$oarlock_timeout" || oarlock_overdue && return
  read -r began _ </proc/uptime; ticks=0
  oarlock_warn || return
  while kill -s 0 $child && ! oarlock_overdue && read -r now _ </proc/uptime; do
    [ $((${{now%.*}}${{now#*.}} - ${{began%.*}}${{began#*.}})) -lt $oarlock_patience ] || return
    sleep 0.1
    [ $(((ticks += 1) % 10)) != 0 ] || oarlock_warn
  done
}}
"""

_NOBODY = "oarlock: run -i has not connected, so the command gets no input"
_CUT_SHORT = r"""printf '\ninput cut short\n' >>"$oarlock_log" """

# The command reads a FIFO, which a helper holds open until the host's `FEED` has it too. The input
# is cut short if nothing holds it any more, and the host never said that it was whole.
PIPE = f"""\
oarlock_input() {{
  mkfifo {RUN_DIR}/input && exec 7<>{RUN_DIR}/input 6<{RUN_DIR}/input || exit
  (
    printf {MONITOR} >/proc/self/comm
    end=$(($(date +%s) + oarlock_attach))
    until [ -d {RUN_DIR}/taken ] || [ "$(date +%s)" -ge $end ]; do sleep 0.2; done
    ! mkdir {RUN_DIR}/taken || echo '{_NOBODY}' >&5
  ) 5>&2 >&7 2>/dev/null 9>&- &
  oarlock_helpers=$!; : >{RUN_DIR}/writer.$!
  exec 7>&-
}}
oarlock_check_input() {{
  for writer in {RUN_DIR}/writer.*; do [ -e "/proc/${{writer##*.}}/fd/7" ] && return; done
  [ -e {RUN_DIR}/whole ] || {_CUT_SHORT}
}}
"""

# The container has the terminal, and the host first types its size. Ctrl-C reaches the supervisor
# too.
TERMINAL = f"""\
oarlock_input() {{
  trap 'exit 143' TERM; trap : ALRM; trap '' INT QUIT
  (while [ $((oarlock_attach -= 1)) -ge 0 ]; do sleep 1; done; kill -s ALRM $$) 9>&- &
  if read -r oarlock_rows oarlock_columns; then
    stty rows "$oarlock_rows" cols "$oarlock_columns" 2>/dev/null; exec 6<&0
  else echo '{_NOBODY}'; {_CUT_SHORT}
  fi
  trap '' ALRM; kill -s KILL $! 2>/dev/null; wait $! 2>/dev/null; trap - ALRM
}}
"""

# The rest are run by the host, through `exec`.

PLAIN_STOP = f": >{RUN_DIR}/plain"

# Copies input that comes in pieces, each after a line with its size. True if a 0 has ended it.
_UNFRAME = """\
unframe() {
  while read -r size; do
    [ "$size" = 0 ] && return
    dd bs="$size" count=1 iflag=fullblock 2>/dev/null || break
  done
  return 1
}
"""

FEED = f"""\
{_UNFRAME}
until [ -p {RUN_DIR}/input ]; do sleep 0.1; done
exec 7>{RUN_DIR}/input; : >{RUN_DIR}/writer.$$
mkdir {RUN_DIR}/taken 2>/dev/null || exit {TAKEN_CODE}
unframe >&7 || exit
: >{RUN_DIR}/whole
exec cat 7>&-
"""

# Its arguments are a mark for `HANG_UP`, the terminal's size if there is one, and the command.
# With no terminal, the first line of input says whether the rest comes in pieces.
ENTER = f"""\
{_UNFRAME}
export OARLOCK_EXEC="$1"; oarlock_size=$2; shift 2
if [ -d /oarlock/python ]; then export PYTHONPATH=/oarlock/python${{PYTHONPATH:+:$PYTHONPATH}}; fi
if [ -r {ENVIRONMENT} ]; then . {ENVIRONMENT}; cd "$PWD"; fi
if [ "$oarlock_size" ]; then stty $oarlock_size 2>/dev/null; exec "$@"; fi
read -r oarlock_framed || exit
[ "$oarlock_framed" ] || exec "$@"
exec 3<&0
{{ unframe <&3 & }} 2>/dev/null | exec "$@" 3<&-
"""

# The container runtime leaves a command running when its connection closes.
HANG_UP = """\
marked() { grep -ls "OARLOCK_EXEC=$1" /proc/[0-9]*/environ | tr -cd '0-9\\n'; }
kill -s HUP $(marked "$1") || exit 0
for _ in 1 2 3 4 5; do [ "$(marked "$1")" ] && sleep 0.2; done
kill -s KILL $(marked "$1"); exit 0
"""

# Goes before a script of `run_in_pods`. It leaves out Oarlock's helpers, and what `exec` started.
OWN_PROCESSES = f"""\
export OARLOCK_PIDS="$(
  set -- /proc/[0-9]*; entered=$(grep -ls OARLOCK_EXEC= /proc/[0-9]*/environ)
  for p; do
    [ $p != /proc/$$ ] && [ $p/ns/mnt -ef /proc/$$/ns/mnt ] && read -r line <$p/stat || continue
    set -- ${{line##*) }}; parent=; read -r parent </proc/$2/comm
    case "$entered $line $parent" in (*$p/environ* | *{MONITOR}*) continue ;; esac
    printf '%s ' ${{p#/proc/}}
  done 2>/dev/null
)"
"""
