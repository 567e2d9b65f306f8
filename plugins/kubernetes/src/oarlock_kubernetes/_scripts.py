"""The shell that runs in pods. It needs a POSIX sh and tar; Oarlock is not installed there."""

PEERS_TIMEOUT_CODE = 75

# Unpacks the code, then waits for each HOST to resolve and each HOST:PORT to accept.
# The first argument bounds the wait for names; the job's pending_timeout bounds that for ports.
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
end=$(($(date +%s) + $1)); shift
for peer; do
  case $peer in
  *:*) until accepts "${{peer%:*}}" "${{peer##*:}}" >/dev/null 2>&1; do sleep 0.5; done ;;
  *) until resolves "$peer" >/dev/null 2>&1; do
       [ "$(date +%s)" -lt $end ] || {{ echo "$peer"; exit {PEERS_TIMEOUT_CODE}; }}
       sleep 0.5
     done ;;
  esac
done
"""

# The kubelet signals only process 1, which ignores TERM unless it handles it, and whose exit
# kills the rest. This passes TERM to the whole tree and outlasts it, as a local keeper does.
# If it is not process 1, the namespace is shared, and it must signal only its own child.
SUPERVISOR = """\
if [ -d /oarlock/python ]; then
  export PYTHONPATH=/oarlock/python${PYTHONPATH:+:$PYTHONPATH}
  export OARLOCK_REPORT_FILE=/dev/termination-log
fi
"$@" & child=$!
if [ $$ = 1 ]; then tree=-1; else tree=$child; fi
trap 'stopping=1; kill -s TERM -- $tree 2>/dev/null' TERM
wait $child 2>/dev/null; code=$?
while kill -s 0 $child 2>/dev/null; do wait $child 2>/dev/null; code=$?; done
while [ "$stopping" ] && kill -s 0 -- $tree 2>/dev/null; do sleep 0.1; done
exit $code
"""
