"""The supervisor's hooks that get an unfinished line, such as a progress bar, into a pod's log.

A container runtime holds back a line until it ends. So the command's output passes through a relay,
which ends a line that has waited with `FALSE_END`, and the host takes that out again.
"""

import shlex

from oarlock_kubernetes._inside_scripts import MONITOR

# Conceal, then reveal: a terminal shows nothing of it in `kubectl logs`.
FALSE_END = b"\x1b[8;28m\n"

# It reads 3. Once its input closes, one more read has all that the command wrote.
# containerd drops what it has not logged soon after a container ends, so it waits after a flood.
_PROGRAM = f"""\
import os, select, time
due, left, drained = None, [0, 3], 0
def put(data):
 while data: data = data[os.write(1, data):]
while 0 in left:
 if 0 in select.select(left, [], [], due and 0.1)[0]: left.remove(0)
 data, now = b"", time.monotonic()
 if 3 in select.select(left, [], [], 0)[0]:
  data = os.read(3, 1 << 20); put(data)
  if not data: left.remove(3)
 drained = min(now + 3, max(now, drained) + len(data) / 65536)
 if b"\\n" in data: due = None
 if data[-1:].strip(b"\\n"): due = due or now + 0.4
 if due and due < now: due = None; put({FALSE_END!r})
if drained > now + 1: time.sleep(drained - now)
os._exit(0)
""".replace("'", '"')

# The command writes to 3 and 4. They are one pipe, so its lines keep their order.
# If the Python fails or is killed, `cat` takes over.
HOOKS = f"""\
oarlock_relay=
oarlock_start_relay() {{
  exec 3>&1 4>&2
  at=/dev/shm/.oarlock-$OARLOCK_JOB_ID-$OARLOCK_ATTEMPT-$OARLOCK_ROLE-$OARLOCK_INDEX
  [ ! -t 1 ] && command -v python3 >/dev/null || return
  mkfifo -m 622 "$at.0" "$at.1" 2>/dev/null || return
  (
    trap '' HUP TERM USR1 USR2 ALRM XCPU; printf {MONITOR} >/proc/self/comm
    python3 -ISc {shlex.quote(_PROGRAM)} || {{ cat <&3 & read -r _; sleep 1; }}
  ) <"$at.0" 2>/dev/null 3<"$at.1" 4>&- 6<&- 9>&- &
  oarlock_relay=$! oarlock_helpers="$oarlock_helpers $!"
  exec 8>"$at.0" 3>"$at.1" 4>&3
  rm -f "$at".?
}}
oarlock_end_relay() {{
  exec 3>&- 4>&- 8>&-
  [ -z "$oarlock_relay" ] || wait $oarlock_relay
}}
"""
