"""The shell that looks at a replica. It needs only /proc, and tools that BusyBox has too."""

from oarlock_inspect._startup import IN_NATIVE_CODE, IN_PYTHON

_COMMON = """\
export LC_ALL=C
pids=${OARLOCK_PIDS-}
[ "${OARLOCK_PIDS+given}" ] || for p in /proc/[0-9]*; do
  [ $p != /proc/$$ ] && [ $p/ns/mnt -ef /proc/$$/ns/mnt ] && pids="$pids ${p#/proc/}"
done
pause() { sleep $1 2>/dev/null || sleep 1; }
line() { line=; { read -r line <"$1"; } 2>/dev/null || [ "$line" ]; }
field() {
  { while read -r key value unit; do [ "$key" = "$2" ] && return; done <"$1"; } 2>/dev/null
  value=
}
"""

# A process is signalled only if it handles the signals, and has the file that is named after it.
# It gets the second only if it has received the first, and has not answered; see `_startup`.
STACKS = f"""{_COMMON}\
ready= mark="@look $$ $(date +%s)"
handles() {{ field /proc/$1/status SigCgt:; case $value in ??[c-f]*) ;; *) return 1 ;; esac; }}
for p in $pids; do
  line /proc/$p/stat || continue
  echo "@process $line"
  case $line in *" (oarlock"*) continue ;; esac
  echo "@command $(head -c 300 /proc/$p/cmdline | tr '\\0\\n' '  ')"
  if handles $p; then
    files=$(ls -l /proc/$p/fd |
      sed -n "s/.* \\([0-9]*\\) -> .*oarlock-\\([a-z]*\\)-$p-\\([0-9-]*\\).*/\\2-\\1-\\3/p")
    for file in $files; do
      echo "@file $file"
      case $file in stack-*) fd=${{file#*-}}; ready="$ready $p/fd/${{fd%%-*}}" ;; esac
    done
  fi
  case "$ready $(readlink /proc/$p/exe)" in *" $p/fd/"*) ;; *python*)
    echo @python
    command -v py-spy >/dev/null && [ "$deep" ] &&
      echo "@py-spy $(py-spy dump --nonblocking --json --pid $p | tr -d '\\n')" ;;
  esac
done 2>/dev/null
[ "$deep" ] && [ "$ready" ] || exit 0
for file in $ready; do echo "$mark" >>/proc/$file; done 2>/dev/null
lacks() {{ field /proc/$1/status $2; case $value in ??[0-3]*) ;; *) return 1 ;; esac; }}
listens() {{
  p=${{1%%/*}}
  line /proc/$p/stat && handles $p && lacks $p ShdPnd: && lacks $p SigBlk: &&
    case ${{line##*) }} in [TtZ]*) false ;; esac &&
    field /proc/$p/fdinfo/${{1##*/}} pos: && [ "$value" ]
}}
for round in 1 2 3; do
  asked=
  for file in $ready; do
    listens $file && kill -{IN_PYTHON} $p && asked="$asked $file:$value"
  done 2>/dev/null
  pause 0.4
  for file in $asked; do
    listens ${{file%:*}} && [ $value = ${{file#*:}} ] && kill -{IN_NATIVE_CODE} $p
  done 2>/dev/null
  pause 0.2
done
for file in $ready; do
  echo "@dump ${{file%%/*}}"
  sed -n "/^$mark\\$/,\\$p" /proc/$file; echo
done 2>/dev/null
"""

GPUS = """\
echo "@visible ${CUDA_VISIBLE_DEVICES-all}"
limit=; command -v timeout >/dev/null && limit="timeout 10"
$limit nvidia-smi --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total \\
  --format=csv,noheader,nounits 2>/dev/null | sed 's/^/@gpu /'
"""

USAGE = f"""{_COMMON}\
sample() {{
  line /proc/uptime; echo "@time $line"
  for p in $pids; do line /proc/$p/stat && echo "@process $line"; done
}}
sample; pause 0.5; sample
for p in $pids; do
  field /proc/$p/smaps_rollup Pss:; [ "$value" ] || field /proc/$p/status VmRSS:
  echo "@memory ${{value:-0}}"
done
"""

# Its arguments are the debugger's two pipes. The second `cat` ends when the debugger lets go.
# Both are opened first: after a `continue`, their numbers are gone or name the job's own files.
DEBUGGER = """\
exec 3<&0 4>"$1" 5<"$2"
(cat >&4; sleep 1; kill $$) <&3 5<&- >/dev/null 2>&1 &
exec cat <&5 4>&-
"""

SHELL = 'exec "$(command -v bash || command -v sh)"'
