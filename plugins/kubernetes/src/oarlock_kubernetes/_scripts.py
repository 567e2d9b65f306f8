"""The shell that runs in pods. It needs a POSIX sh and tar; Oarlock is not installed there."""

PEERS_TIMEOUT_CODE = 75
TIMEOUT_CODE = 124
# The controller sees whether a late peer is making progress. This bounds the wait without one.
PEERS_SECONDS = 3600

# Unpacks the code, then waits for each HOST to resolve and each HOST:PORT to accept.
# The first argument bounds the wait for names; the job's pending_timeout bounds that for ports.
# $OARLOCK_TIMEOUT is the job's, in a pod that has no deadline of its own.
INIT = f"""\
trap 'exit 143' TERM
has() {{ command -v "$1" >/dev/null 2>&1; }}
py() {{ "$(command -v python3 || command -v python)" -c "import socket, sys; $@"; }}
resolves() {{
  if has getent; then getent hosts "$1"
  elif has python3 || has python; then py 'socket.getaddrinfo(sys.argv[1], 0)' "$1"
  elif has ping; then ! ping -c 1 -W 1 "$1" 2>&1 | grep 'bad address'
  fi
}}
accepts() {{
  if has bash; then bash -c ': <"/dev/tcp/$0/$1"' "$1" "$2"
  elif has python3 || has python; then py 'socket.create_connection(sys.argv[1:], 2)' "$1" "$2"
  else nc -z -w 2 "$1" "$2"
  fi
}}
if [ -d /oarlock/chunks ]; then cat /oarlock/chunks/* | tar -xzof - -C /oarlock/code || exit; fi
began=$(date +%s); end=$((began + $1)); shift
in_time() {{
  [ -z "$OARLOCK_TIMEOUT" ] || [ "$(date +%s)" -le $((began + OARLOCK_TIMEOUT)) ] ||
    exit {TIMEOUT_CODE}
}}
for peer; do
  case $peer in
  *:*) until accepts "${{peer%:*}}" "${{peer##*:}}" >/dev/null 2>&1; do in_time; sleep 0.5; done ;;
  *) until resolves "$peer" >/dev/null 2>&1; do
       [ "$(date +%s)" -lt $end ] || {{ echo "$peer"; exit {PEERS_TIMEOUT_CODE}; }}
       in_time; sleep 0.5
     done ;;
  esac
done
"""

# The kubelet signals only process 1, which ignores TERM unless it handles it, and whose exit
# kills the rest. This stops the tree in the order that a local supervisor does, and outlasts it:
# each process gets TERM once, when its parent has ended. A shell's foreground command gets it with
# the shell, the `tee` of a pipeline after its writer, and what had left the tree before last.
# `&` makes a command ignore INT and QUIT. Where `env` or Python can undo that, an ignored QUIT
# marks what a script itself put in the background; that is left to its trap for 3 seconds.
_SUPERVISOR = """\
if [ -d /oarlock/python ]; then
  export PYTHONPATH=/oarlock/python${PYTHONPATH:+:$PYTHONPATH}
  export OARLOCK_STARTUP_DIR=/oarlock/python OARLOCK_REPORT_FILE=/dev/termination-log
fi
children() {
  found=
  for stat in /proc/[0-9]*/stat; do
    { read -r line <"$stat"; } 2>/dev/null || continue
    has "$oarlock_helpers" ${line%% *} && continue
    case ${line##*) } in [!Z]" $1 "*) found="$found ${line%% *}" ;; esac
  done
}
has() { case " $1 " in *" $2 "*) ;; *) return 1 ;; esac; }
background() { grep -q '^SigIgn:.*[4-7c-f]$' /proc/$1/status; }
visit() {
  for pid; do
    for other; do
      [ -p /proc/$pid/fd/0 ] && [ /proc/$pid/fd/0 -ef /proc/$other/fd/1 ] && piped="$piped $pid"
    done
    has "$sent $piped $spared" $pid && continue
    next=
    case $(readlink /proc/$pid/exe) in */sh | */[bd]ash | */[akz]sh | */busybox)
      shells="$shells $pid"; children $pid
      for other in $found; do
        [ "$marked" ] && background $other || next="$next $other"
      done ;;
    esac
    sent="$sent $pid"; kill -s TERM $pid
    visit $next
  done
}
stop() {
  trap : TERM
  oarlock_warn_first
  children $$; detached=$found; sent= piped= shells= round=0 roots=$child
  while [ "$roots" ]; do
    spared=$piped piped=
    visit $roots
    round=$((round + 1))
    [ $round = 30 ] && for shell in $shells; do
      children $shell
      for pid in $found; do has "$sent" $pid && continue 2; done
      left=
      for pid in $found; do background $pid && left="$left $pid"; done
      visit $left
    done
    sleep 0.1
    children $$; roots=
    for pid in $found; do [ $pid != $child ] && has "$detached" $pid || roots="$roots $pid"; done
    for pid in $sent; do kill -s 0 $pid && roots="$roots $pid"; done
    roots=${roots:-$found}
    oarlock_overdue && kill -s KILL $roots $found
  done
}
marked=1
if [ "${1#*=}" = "$1" ] && env --default-signal=INT true 2>/dev/null; then
  set -- env --default-signal=INT,QUIT "$@"
elif python3 -ISc '' 2>/dev/null; then
  set -- python3 -ISc 'import os, signal, sys
for number in 2, 3, 13, 25: signal.signal(number, signal.SIG_DFL)
with open("/proc/self/environ", "rb") as file: pairs = file.read().split(b"\\0")[:-1]
words = ["sh", "-c", "exec \\"$@\\"", "oarlock", *sys.argv[1:]]
os.execve("/bin/sh", words, dict(pair.split(b"=", 1) for pair in pairs))' "$@"
else marked=
fi
oarlock_before
exec 6</dev/null
oarlock_begin
"$@" <&6 >&3 2>&4 3>&- 4>&- 6<&- 8>&- 9>&- & child=$!
trap 'stop 5>&2 2>/dev/null' TERM
wait $child 2>/dev/null; code=$?
wait $child 2>/dev/null; last=$?
[ $last = 127 ] || code=$last
trap : TERM
oarlock_end
oarlock_after
exit $code
"""
_NO_HOOKS = "oarlock_before() { :; }; oarlock_after() { :; }; oarlock_overdue() { false; }\n"


def supervisor(hooks: str) -> str:
    """`hooks` defines what runs around the command, and whether a stopped one is overdue.

    Those of `_inside_scripts` must go before it all.
    """
    return hooks + _SUPERVISOR


SUPERVISOR = supervisor(_NO_HOOKS)
