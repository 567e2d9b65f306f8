"""The supervisor's hooks that get an unfinished line, such as a progress bar, into a pod's log.

A container runtime holds back a line until it ends. So the command's output passes through a relay,
which ends a line that has waited with `FALSE_END`, and the host takes that out again.
"""

import shlex

from oarlock_kubernetes._inside_scripts import MONITOR

# Conceal, then reveal: a terminal shows nothing of it in `kubectl logs`.
FALSE_END = b"\x1b[8;28m\n"

# It reads 3 and 4. Once its input closes, one more read of each has all that the command wrote.
# containerd drops what it has not logged soon after a container ends, so it waits after a flood.
_PROGRAM = f"""\
import os, select, time
due, left, drained = {{}}, [0, 3, 4], 0
def put(fd, data):
 while data: data = data[os.write(fd - 2, data):]
while 0 in left:
 ready = select.select(left, [], [], 0.1 if due else None)[0]
 for fd in select.select(left, [], [], 0)[0] if 0 in ready else ready:
  data = os.read(fd, 1 << 20); put(fd, data)
  now = time.monotonic(); drained = min(now + 3, max(now, drained) + len(data) / 65536)
  if not data: left.remove(fd)
  if b"\\n" in data: due.pop(fd, 0)
  if data[-1:].strip(b"\\n"): due.setdefault(fd, now + 0.4)
 for fd in [fd for fd in due if due[fd] < time.monotonic()]:
  del due[fd]; put(fd, {FALSE_END!r})
if drained > now + 1: time.sleep(drained - now)
os._exit(0)
""".replace("'", '"')

# The command writes to 3 and 4. If the Python fails or is killed, `cat` takes over.
HOOKS = f"""\
oarlock_relay=
oarlock_start_relay() {{
  exec 3>&1 4>&2
  at=/dev/shm/.oarlock-$OARLOCK_JOB_ID-$OARLOCK_ATTEMPT-$OARLOCK_ROLE-$OARLOCK_INDEX
  [ ! -t 1 ] && command -v python3 >/dev/null || return
  mkfifo -m 622 "$at.0" "$at.1" "$at.2" 2>/dev/null || return
  (
    trap '' HUP TERM USR1 USR2 ALRM XCPU; printf {MONITOR} >/proc/self/comm
    exec 5>&2 2>/dev/null
    (exec python3 -ISc {shlex.quote(_PROGRAM)} 2>&5) ||
      {{ cat <&3 & cat <&4 >&5 & read -r _; sleep 1; }}
  ) <"$at.0" 3<"$at.1" 4<"$at.2" 6<&- 9>&- &
  oarlock_relay=$! oarlock_helpers="$oarlock_helpers $!"
  exec 8>"$at.0" 3>"$at.1" 4>"$at.2"
  rm -f "$at".?
}}
oarlock_end_relay() {{
  exec 3>&- 4>&- 8>&-
  [ -z "$oarlock_relay" ] || wait $oarlock_relay
}}
"""
