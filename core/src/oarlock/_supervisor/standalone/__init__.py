"""The supervisor: one tiny process per replica, which outlives the controller.

It holds the replica's lock, owns its process tree, writes its log and records its exit.
It runs without site-packages, and its memory is every replica's, so it imports little.
It is also shipped to machines whose Python is 3.6, which is why signatures quote newer types.

Files in a replica's folder:
    lock     held while the supervisor lives
    claim    created once, by whoever starts or cancels the replica
    control  a FIFO: T asks for a graceful stop, K for an immediate one, P for a stop that
             begins with the warning signal, and N for that signal alone
    waiting  the port that it waits for
    process  pid, start time and birth of the command
    environ  the command's variables, for `exec`
    adopted  pid and birth of each outsider whose descendants are the replica's (see `sharing`)
    cgroup   the path of its own, if its memory is limited
    usage    its CPU seconds and peak memory
    exit     wait status, cause, time, and whether the whole tree is gone
    log.N    output, from byte N
    files/   the pod's files
    input    a FIFO, for `run -i`; `size` is that terminal's

A second control FIFO lies outside the job's folder, so that the supervisor can be found after
someone deletes that. It also takes R, to restore the files; A, once `input` has its writer;
and W, when `size` has changed.
"""
