"""sbatch's options, as of Slurm 22.05 to 26.05."""

# An option that ends in = needs a value, and one that ends in ? may have one attached.
_SLURMS = """
    account= acctg-freq= array= batch= bb= bbf= begin= chdir= cluster= cluster-constraint=
    clusters= comment= consolidate-segments constraint= container= container-id= context=
    contiguous core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task= deadline=
    delay-boot= dependency= distribution= error= exclude= exclusive? export= export-file= external
    extra= extra-node-info= get-user-env? gid= gpu-bind= gpu-freq= gpus= gpus-per-node=
    gpus-per-socket= gpus-per-task= gres= gres-flags= help hint= hold ignore-pbs input= job-name=
    kill-on-invalid-dep= licenses= mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu=
    mem-per-gpu= mem-update= mincpus= network= nice? no-kill? no-requeue nodefile= nodelist= nodes=
    ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= ntasks-per-tres=
    oom-kill-step? open-mode= output= overcommit oversubscribe parsable partition= power= prefer=
    priority= profile= propagate? qos= quiet reboot requeue? reservation= resources= resv-ports?
    runtime= segment= signal= sockets-per-node= spread-job spread-segments stepmgr switches=
    tasks-per-node= test-only thread-spec= threads-per-core= time= time-min= tmp= tres-bind=
    tres-per-task= uid= usage use-min-nodes verbose version wait wait-all-nodes= wckey= wrap=
"""
# Those of widespread plugins (Pyxis, Shifter, uenv), and of older versions. Never abbreviated.
_OTHERS = """
    container-image= container-mounts= container-workdir= container-name= container-env=
    container-save= container-mount-home no-container-mount-home container-remap-root
    no-container-remap-root container-entrypoint no-container-entrypoint container-writable
    container-readonly image= module= volume= uenv= view= environment= gpu_cmode= x11? auks=
    workdir= mem_bind= share
"""


def _table(text: str) -> dict[str, str]:
    return {word.rstrip("=?"): word[len(word.rstrip("=?")) :] for word in text.split()}


SLURMS = _table(_SLURMS)
ALL = SLURMS | _table(_OTHERS)
ALIASES = {
    "cluster": "clusters",
    "mem_bind": "mem-bind",
    "ntasks-per-tres": "ntasks-per-gpu",
    "share": "oversubscribe",
    "tasks-per-node": "ntasks-per-node",
    "workdir": "chdir",
}
_SHORT = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency
    e:error F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters
    m:distribution N:nodes n:ntasks O:overcommit o:output p:partition Q:quiet q:qos S:core-spec
    s:oversubscribe t:time V:version v:verbose W:wait w:nodelist x:exclude
"""
SHORT = {word[0]: word[2:] for word in _SHORT.split()}
