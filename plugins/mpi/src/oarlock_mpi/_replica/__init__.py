"""The program that runs in each replica, as one text. See `_bundle` for the rules it follows.

Every replica is a `Node`, which serves `rsh` and looks after its own ranks. The launcher, or else
worker 0, is also the `Leader`, which runs mpirun. mpirun starts a daemon of its own in each
replica through the `agent`, and that daemon starts each `rank`.
"""
