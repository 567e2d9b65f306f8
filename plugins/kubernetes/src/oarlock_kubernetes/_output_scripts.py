"""The shell that restores, holds and hands over a pod's outputs. See `_output_pods`.

The containers of a pod meet in /oarlock/state. The supervisor leaves its `pid` there, and keeps the
pipe `alive` open, so that the sidecar learns of its end even if it is killed.
"""

NOTE_PREFIX = "oarlock-outputs: "
NOTHING_TO_COLLECT = "nothing to collect"

_COPY = """\
oarlock_copy() {
  if [ -d "$1" ]; then mkdir -p "$2" && cp -Rpf "$1/." "$2/"
  else mkdir -p "${2%/*}" && cp -pf "$1" "$2"
  fi
}
oarlock_restore() {
  [ ! -e "/oarlock/output/$2" ] || oarlock_copy "/oarlock/output/$2" "./$2" ||
    { echo "oarlock: cannot restore $2 in $PWD" >&2; exit 1; }
}
oarlock_leads_out() {
  link=. rest=$1/
  while [ "$rest" ]; do
    link=$link/${rest%%/*} rest=${rest#*/}
    [ -L "$link" ] || continue
    case $(readlink -f "$link")/ in /oarlock/code/* | /oarlock/output/*) ;; *) return 0 ;; esac
  done
  return 1
}
"""

# On a claim, replicas copy at the same time. A file that one has not changed replaces nothing, and
# one that is already there from this attempt is replaced only by the first replica. Files are
# compared with a list of how they were at the start, as clocks differ and `mv` keeps their times.
# The lock is a folder, as some claims have no hard links. One that was left behind is waited out.
# `cp -p` fails where the claim refuses `chown`.
_MERGE = """\
oarlock_had= oarlock_own='<%i %s %y %z %n>' oarlock_shared='<%s %y %n>'
oarlock_list_inside() {
  stat -c "$1" "$2"/* "$2"/.[!.]* "$2"/..?*
  for path in "$2"/*/ "$2"/.[!.]*/ "$2"/..?*/; do
    if [ -d "$path" ] && [ ! -L "${path%/}" ]; then oarlock_list_inside "$1" "${path%/}"; fi
  done
}
oarlock_list() {
  [ "$oarlock_keeps" = claim ] && [ -e "$2/$4" ] || return 0
  oarlock_had=$oarlock_had$(stat -Lc "$1" "$2/$4"; oarlock_list_inside "$1" "$2/$4")
} 2>/dev/null
oarlock_unchanged() {
  now=$(stat -$3c "$1" "$2" 2>/dev/null) || return
  case $oarlock_had in *"$now"*) ;; *) return 1 ;; esac
}
oarlock_exists() { [ -e "$1" ] || [ -L "$1" ]; }
oarlock_taken() { oarlock_exists "$2" && ! oarlock_unchanged "$oarlock_shared" "$2" "$3"; }
oarlock_yields() {
  if [ -L "$1" ] && [ -z "$3" ]; then [ "$(readlink "$1")" = "$(readlink "$2")" ] && return
  else cmp -s "$1" "$2" 2>/dev/null && return
  fi
  oarlock_taken "$@" || return
  [ "$clashed" ] || oarlock_note "clash ${1#./}"; clashed=1
  [ "$OARLOCK_ROLE-$OARLOCK_INDEX" != "$oarlock_first" ]
}
oarlock_publish() { { [ ! -d "$2" ] || rm -rf "$2"; } && mv -f "$partial" "$2"; }
oarlock_merge() {
  if [ -d "$1" ] && { [ "$3" ] || [ ! -L "$1" ]; }; then
    mkdir -p "$2" || return
    for path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
      if [ -f "$path" ] || [ -d "$path" ] || [ -L "$path" ]; then
        oarlock_merge "$path" "$2/${path##*/}" || return
      fi
    done
    return 0
  fi
  if oarlock_exists "$2"; then
    oarlock_unchanged "$oarlock_own" "$1" "$3" || oarlock_yields "$@" && return
  fi
  partial=${2%/*}/.oarlock-$OARLOCK_ROLE-$OARLOCK_INDEX lock=$2.oarlock-lock tries=0
  [ -d "${2%/*}" ] || mkdir -p "${2%/*}" || return
  ! oarlock_exists "$partial" || rm -f "$partial" || return
  (umask 0; exec cp -f${3:-P} "$1" "$partial") || return
  [ -L "$partial" ] || touch -r "$1" "$partial" 2>/dev/null
  until mkdir "$lock" 2>/dev/null || [ $((tries += 1)) -gt 50 ]; do sleep 0.1; done
  if oarlock_taken "$@"; then outcome=taken; else oarlock_publish "$@"; outcome=$?; fi
  rmdir "$lock" 2>/dev/null
  [ $outcome = taken ] || return $outcome
  if oarlock_yields "$@"; then rm -f "$partial"; else oarlock_publish "$@"; fi
}
"""

# Each script below follows `oarlock_each COMMAND`, which runs it with each output's number and
# name, and the settings that it reads.

# After the init container's own script: wait for what the host sends.
RECEIVE = f"""\
{_COPY}
until [ -e /oarlock/state/received ]; do in_time; sleep 0.1; done
put_back() {{ oarlock_leads_out "$2" || oarlock_restore "$@"; }}
if [ "$oarlock_restores" ]; then cd /oarlock/code && oarlock_each put_back; fi
"""

# The supervisor's hooks. What it has to tell the host goes in its termination message.
# The sidecar cannot follow a link out of the snapshot, so a copy takes the link's place.
SUPERVISOR_HOOKS = f"""\
{_COPY}{_MERGE}
oarlock_note() {{ printf '\\n{NOTE_PREFIX}%.300s\\n' "$*" >>"$oarlock_notes"; }} 2>/dev/null
oarlock_before() {{
  trap 'exit 143' TERM
  mkfifo /oarlock/state/alive 2>/dev/null && exec 9<>/oarlock/state/alive
  echo $$ >/oarlock/state/pid
  [ -z "$oarlock_notice" ] || printf 'oarlock: %s\\n' "$oarlock_notice" >&2
  if [ "$oarlock_restores" ]; then
    oarlock_each oarlock_list "$oarlock_shared" /oarlock/output
    oarlock_each oarlock_restore
  fi
  oarlock_each oarlock_list "$oarlock_own" .
  : >/oarlock/state/started
  sleep 0.01 2>/dev/null
}}
oarlock_overdue() {{
  [ -e /oarlock/state/kill ] && return
  read -r now _ </proc/uptime || return
  [ "${{now%.*}}" -gt "${{oarlock_kill_at:=$((${{now%.*}} + oarlock_grace))}}" ]
}}
oarlock_copy_whole() {{
  [ ! -e "$2/$1" ] || return 0
  partial=$2/.oarlock-partial whole=$2/$1
  rm -rf "$partial"
  oarlock_copy "./$1" "$partial" && mkdir -p "${{whole%/*}}" && mv "$partial" "$whole"
}}
oarlock_replace_link() {{
  oarlock_leads_out "$2" && [ -e ".oarlock-linked/$link" ] || return 0
  said=$({{ rm -f "$link" && mv ".oarlock-linked/$link" "$link"; }} 2>&1) ||
    failed="$2: ${{said##*: }}"
}}
oarlock_keep() {{
  if [ -f "./$2" ] || [ -d "./$2" ]; then
    files=1
    said=$(case $oarlock_keeps in
      (claim) oarlock_merge "./$2" "/oarlock/output/$2" L ;;
      (copy) oarlock_copy_whole "$2" /oarlock/kept ;;
      (*) ! oarlock_leads_out "$2" || oarlock_copy_whole "$2" .oarlock-linked ;;
    esac 2>&1) || failed="$2: ${{said##*: }}"
  elif [ ! -e "/oarlock/output/$2" ]; then missing="$missing $1"
  fi
}}
oarlock_strays() {{
  [ "$PWD" = /oarlock/code ] || [ "$(stat -c %d .)" = "$(stat -c %d /)" ] || return
  [ "$PWD" != / ] || set -- -maxdepth 2 -path ./tmp -prune -o -path ./etc -prune -o "$@"
  : >/oarlock/state/finished
  find . -xdev "$@" -name __pycache__ -prune -o -name .cache -prune -o -type f \\
    -newer /oarlock/state/started ! -newer /oarlock/state/finished -print | head -n 4 |
    while IFS= read -r path; do oarlock_note "stray ${{path#./}}"; done
}} 2>/dev/null
oarlock_after() (
  files= missing= failed= clashed=
  oarlock_each oarlock_keep
  if [ -d .oarlock-linked ]; then oarlock_each oarlock_replace_link; rm -rf .oarlock-linked; fi
  [ -z "$failed" ] || oarlock_note "failed $failed"
  [ -z "$missing" ] || oarlock_note "missing$missing"
  oarlock_find_strays
  [ -z "$files$(ls -A /oarlock/output 2>&1)" ] || oarlock_note files
  oarlock_note ended
)
"""

# It starts in the folder that has the named outputs. USR1 releases it.
SIDECAR = f"""\
trap 'exit 0' USR1 TERM
echo $$ >/oarlock/state/sidecar
found() {{ [ ! -e "./$2" ] || files=1; }}
if [ "$oarlock_supervised" ]; then
  until [ -s /oarlock/state/pid ]; do sleep 0.1; done
  if [ -p /oarlock/state/alive ]; then
    trap '' TERM
    exec 8<>/oarlock/state/alive 7</oarlock/state/alive 8>&-
    read -r _ <&7
    : >/oarlock/state/ended
    files=$(ls -A /oarlock/output 2>&1); oarlock_each found
    if [ -z "$files$oarlock_restored" ]; then
      echo {NOTHING_TO_COLLECT} >/dev/termination-log; exit 0
    fi
  fi
fi
while :; do sleep 86400 & wait $!; done
"""

# The rest are run by the host, through `exec`.

# Unpacks the next $2 bytes of its input in the folder $1. The command may run as another user.
UNPACK = """\
[ ! -e /oarlock/state/received ] || exit 0
head -c "$2" | tar -xof - -C "$1" --strip-components=1 || exit
chmod -R "$3" "$1" 2>/dev/null; exit 0
"""
RECEIVED = ": >/oarlock/state/received"
STOP = """\
read -r pid </oarlock/state/pid || exit
[ -z "$1" ] || : >/oarlock/state/kill
kill -s TERM "$pid"
"""
AWAIT_END = "until [ -e /oarlock/state/ended ]; do echo; sleep 0.2; done"
RELEASE = 'read -r pid </oarlock/state/sidecar && kill -s USR1 "$pid"'
# A line for each path: `none`, `empty`, `folder`, or whether it is a `new` or an `old` file.
PROBE = """\
for path; do
  if [ -d "$path" ]; then [ "$(ls -A "$path/" 2>&1 | head -n 1)" ] && echo folder || echo empty
  elif [ ! -f "$path" ]; then
    case $(LC_ALL=C ls -d "$path" 2>&1) in *'Permission denied') echo new ;; *) echo none ;; esac
  elif [ /oarlock/state/started -nt "$path" ]; then echo old
  else echo new
  fi
done
"""
# A line for each path, with its KiB.
MEASURE = """\
for path; do
  size=$(du -skH "$path" 2>/dev/null); size=${size%%[!0-9]*}; echo "${size:-0}"
done
"""
# The first $2 bytes about what is in the folder $1, or else about $1 itself: mode, size, time and
# name, and then a slash, which no name can have. `stat` fails for a file that has just gone, so the
# tools are tried first: without them, the folder would seem empty.
LIST = """\
export LC_ALL=C
[ -d "$1" ] || { cd "${1%/*}/" && exec stat -Lc '%f %s %Y %n/' "./${1##*/}"; }
cd "$1" && [ -r . ] || { echo "Permission denied" >&2; exit 1; }
stat -c %f . >/dev/null && find . -maxdepth 0 >/dev/null && head -c 1 /dev/null || exit
find . -mindepth 1 -maxdepth 1 -exec stat -c '%f %s %Y %n/' {} + 2>/dev/null | head -c "$2"
"""
PACK = """\
export LC_ALL=C; unset TAR_OPTIONS
if [ -d "$1" ]; then cd "$1" && exec tar -cf - .
else cd "${1%/*}/" && exec tar -chf - -- "${1##*/}"
fi
"""
# A reader pod ends by itself once nobody has touched it for $1 seconds.
READER = """\
trap 'exit 0' TERM
while :; do
  rm -f /oarlock/state/used; sleep "$1" & wait $!
  [ -e /oarlock/state/used ] || exit 0
done
"""
TOUCH = ": >/oarlock/state/used"
