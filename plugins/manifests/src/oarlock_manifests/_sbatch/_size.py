"""Works out the nodes of a job, and the tasks, CPUs, memory and GPUs of each, as Slurm does."""

import re
from typing import Any

from oarlock import InputError
from oarlock_manifests._sbatch import _values
from oarlock_manifests._sbatch._directives import Directive, Directives

MAX_NODES = 2048
MAX_TASKS_PER_NODE = 1024
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPUS = ("gpus", "gpus-per-node", "gpus-per-task", "gres")
_ASKED = ("ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu")
_LAYOUT = ("sockets-per-node", "cores-per-socket", "threads-per-core")
_EXCLUSIVE = (
    _MEMORY,
    ("cpus-per-task", "cpus-per-gpu"),
    *(("ntasks-per-gpu", n) for n in ("gpus-per-task", "gpus-per-socket", "ntasks-per-node")),
)


class Size:
    """Takes the directives about size. A number that the script leaves open is 0 at first."""

    def __init__(self, directives: Directives) -> None:
        self._directives = directives
        self._given = {
            name: directive
            for name in ("nodes", *_ASKED, *_MEMORY, *_GPUS, "gpus-per-socket", "tres-per-task")
            if (directive := directives.peek(name))
        }
        self._refuse_clashes()
        self.for_slurm: list[Directive] = []
        """Those that a role cannot express."""
        self._types: set[str] = set()
        self._unused: set[str] = set()
        self._fewest, self._most = directives.value("nodes", _values.node_counts) or (0, 0)
        self._tasks = self._count("ntasks")
        self._tasks_per_node = self._count("ntasks-per-node")
        self._tasks_per_gpu = self._count("ntasks-per-gpu")
        self._cpus_per_task = self._count("cpus-per-task")
        self._cpus_per_gpu = self._count("cpus-per-gpu")
        self._read_gpus()
        self._read_tres_per_task()
        self._read_layout()
        self._check_tasks_are_known()
        self._infer_from_gpus()
        self._spread = not (self._fewest or self._tasks_per_node) and self._tasks > 1
        self._nodes = self._settle_nodes()
        if self._tasks_per_gpu:
            self._match_tasks_and_gpus()
        self._tasks = self._tasks or self._nodes * (self._tasks_per_node or 1)
        self._processes = _share(self._tasks, self._nodes)
        if self._processes > MAX_TASKS_PER_NODE:
            message = f"{self._processes:,} tasks on a node; the limit is {MAX_TASKS_PER_NODE:,}"
            raise self._error(message, "ntasks-per-node", "ntasks", "ntasks-per-gpu")
        self._gpu = self._node_gpus()
        self._cpu = self._node_cpus()
        self._memory = self._node_memory()

    @property
    def role(self) -> dict[str, Any]:
        memory = f"{self._memory}Mi" if self._memory % 1024 else f"{self._memory // 1024}Gi"
        resources = {"cpu": self._cpu, "memory": self._memory and memory, "gpu": self._gpu}
        resources = {name: amount for name, amount in resources.items() if amount}
        role = {"replicas": self._nodes, "processes": self._processes}
        return role | ({"resources": resources} if resources else {})

    @property
    def options(self) -> dict[str, Any]:
        """For the framework."""
        names = (*_ASKED, *_MEMORY, *_GPUS)
        return {
            "asked": [name for name in names if name in self._given and name not in self._unused],
            "ntasks": self._tasks if self._tasks % self._nodes else None,
            "spread": self._spread,
        }

    @property
    def written(self) -> dict[str, int]:
        return {"replicas": self._nodes, "processes": self._processes, "gpu": self._gpu}

    @property
    def gpu_type(self) -> str:
        return min(self._types) if len(self._types) == 1 else ""

    # Reading

    def _refuse_clashes(self) -> None:
        for names in _EXCLUSIVE:
            given = sorted((self._given[n] for n in names if n in self._given), key=_line)
            if len(given) > 1:
                raise given[1].error(f"cannot be given with --{given[0].name}; keep one")

    def _count(self, name: str) -> int:
        return self._directives.value(name, _values.count) or 0

    def _read_gpus(self) -> None:
        self._gpus = self._gpu_count("gpus")
        self._gpus_per_task = self._gpu_count("gpus-per-task")
        per_node, gres = self._gpu_count("gpus-per-node"), self._gpu_count("gres")
        if per_node and gres and per_node != gres:
            self._directives.warn(self._given["gpus-per-node"], "is left out, as --gres wins")
        self._gpus_per_node = gres or per_node
        if gres:
            self._unused.add("gpus-per-node")  # newer versions of Slurm refuse the two together
        if per_socket := self._gpu_count("gpus-per-socket"):
            if not (sockets := self._directives.peek("sockets-per-node")):
                raise self._error("needs --sockets-per-node", "gpus-per-socket")
            self._gpus_per_node = self._gpus_per_node or per_socket * sockets.parse(_values.count)

    def _gpu_count(self, name: str) -> int:
        if not (directive := self._directives.take(name)):
            return 0
        listed = directive.parse(_values.resources if name == "gres" else _values.gpus)
        gpus = [resource for resource in listed if resource.name == "gpu"]
        typed = [gpu for gpu in gpus if gpu.type]
        if gpus and self._types and bool(typed) == ("" in self._types):
            raise directive.error("must name the type of GPU if other directives do, and only then")
        self._types.update(gpu.type for gpu in typed or gpus)
        if len(listed) > 1 or gpus != listed:
            self.for_slurm.append(directive)
        if not gpus:
            self._unused.add(name)
        # A count without a type includes those with one.
        return max([sum(gpu.number for gpu in typed), *(gpu.number for gpu in gpus)])

    def _read_tres_per_task(self) -> None:
        if not (directive := self._directives.take("tres-per-task")):
            return
        for name, kind, number in directive.parse(_values.resources):
            if name == "cpu" and self._cpus_per_task in (0, number):
                self._cpus_per_task, self._given["cpus-per-task"] = number, directive
            elif name == "gpu" and self._gpus_per_task in (0, number):
                self._gpus_per_task, self._given["gpus-per-task"] = number, directive
                self._types.update([kind] if kind else [])
            else:
                raise directive.error("can only give cpu and gres/gpu, and each only once")

    def _read_layout(self) -> None:
        """These stay among the directives, as Slurm still needs them."""
        hosts, file = self._directives.peek("nodelist"), self._directives.peek("nodefile")
        if file and not self._fewest:
            raise file.error("give --nodes too, as the hosts cannot be counted")
        if hosts and not self._fewest:
            self._fewest = hosts.parse(_values.host_count)
            self._most = 0 if self._tasks else self._fewest
        layout = [d.parse(_least) for name in _LAYOUT if (d := self._directives.peek(name))]
        if info := self._directives.peek("extra-node-info"):
            layout = info.parse(lambda text: [_least(part) for part in text.split(":")[:3]])
        fixed = (self._fewest or info) and self._fewest == self._most
        if layout and fixed and not (self._tasks or self._tasks_per_node):
            self._tasks = self._fewest or 1
            for number in layout:
                self._tasks *= number

    # Working out the rest

    def _check_tasks_are_known(self) -> None:
        if not self._gpus_per_task or self._tasks or self._gpus:
            return
        fixed = 0 < self._fewest == self._most
        if self._tasks_per_node and not self._fewest:
            message = "comes with no number of nodes, so the job has one; -n gives it more"
            self._directives.warn(self._given["ntasks-per-node"], message)
        elif not (self._tasks_per_node or (fixed and not self._cpus_per_task)):
            raise self._error("needs --ntasks, --ntasks-per-node or --gpus", "gpus-per-task")
        elif fixed:
            self._tasks = self._fewest * (self._tasks_per_node or 1)

    def _infer_from_gpus(self) -> None:
        if self._tasks and self._fewest:
            if self._tasks < self._fewest:
                message = f"{self._tasks} tasks cannot fill {self._fewest} nodes"
                where = self._given["ntasks"]
                self._directives.warn(where, f"{message}, so the job has {self._tasks}")
            self._fewest, self._most = min(self._fewest, self._tasks), min(self._most, self._tasks)
        if self._gpus and self._gpus_per_node:
            nodes = self._ratio(self._gpus, self._gpus_per_node, "gpus", "a node's GPUs")
            if not self._fewest <= nodes <= (self._most or nodes) or 0 < self._tasks < nodes:
                raise self._error(f"makes {nodes} nodes, which other directives rule out", "gpus")
            self._fewest = self._most = nodes
        if self._gpus and self._gpus_per_task:
            tasks = self._ratio(self._gpus, self._gpus_per_task, "gpus", "--gpus-per-task")
            if self._tasks not in (0, tasks):
                raise self._error(f"makes {tasks} tasks, and --ntasks is {self._tasks}", "gpus")
            self._tasks = tasks
        if self._gpus_per_node and self._gpus_per_task:
            name = "gres" if "gpus-per-node" in self._unused else "gpus-per-node"
            tasks = self._ratio(self._gpus_per_node, self._gpus_per_task, name, "--gpus-per-task")
            if self._tasks_per_node not in (0, tasks):
                message = f"makes {tasks} tasks on a node, and not {self._tasks_per_node}"
                raise self._error(message, "gpus-per-task")
            self._tasks_per_node = tasks

    def _settle_nodes(self) -> int:
        needed = _share(self._tasks, self._tasks_per_node or MAX_TASKS_PER_NODE)
        if self._tasks_per_gpu and self._gpus_per_node:
            needed = _share(self._tasks, self._tasks_per_gpu * self._gpus_per_node)
        nodes = max(1, self._fewest, needed)
        if 0 < self._most < nodes:
            message = f"{self._tasks:,} tasks need {nodes:,} nodes, and the job has {self._most}"
            raise self._error(message, "ntasks", "gpus")
        if nodes > MAX_NODES:
            message = f"{nodes:,} nodes; the limit is {MAX_NODES:,}"
            raise self._error(message, "nodes", "ntasks", "gpus")
        if 0 < self._tasks < nodes:
            raise self._error(f"makes {self._tasks} tasks, too few for {nodes} nodes", "gpus")
        if 0 < self._gpus < nodes:
            raise self._error(f"{self._gpus} GPUs are too few for {nodes} nodes", "gpus")
        if nodes < self._most:
            self.for_slurm.append(self._given["nodes"])
            self._directives.warn(self._given["nodes"], f"is a range; off Slurm it is {nodes}")
        return nodes

    def _match_tasks_and_gpus(self) -> None:
        if gpus := self._gpus or self._gpus_per_node * self._nodes:
            if self._tasks not in (0, tasks := gpus * self._tasks_per_gpu):
                message = f"makes {tasks} tasks, and --ntasks is {self._tasks}"
                raise self._error(message, "ntasks-per-gpu")
            self._tasks = tasks
        elif self._tasks or self._fewest:
            self._tasks = self._tasks or self._nodes * self._tasks_per_gpu
            self._gpus = self._ratio(self._tasks, self._tasks_per_gpu, "ntasks", "--ntasks-per-gpu")
        else:
            raise self._error("needs --ntasks, or a number of GPUs", "ntasks-per-gpu")

    def _node_gpus(self) -> int:
        if self._gpus_per_node or self._gpus_per_task:
            return self._gpus_per_node or self._gpus_per_task * self._processes
        each = _share(self._gpus, self._nodes)
        if self._gpus % self._nodes and (total := self._given.get("gpus")):
            self.for_slurm.append(total)
            self._directives.warn(total, f"does not divide evenly; off Slurm each node has {each}")
        return each

    def _node_cpus(self) -> int:
        if self._cpus_per_gpu and not self._gpu:
            self._unused.add("cpus-per-gpu")
            self._directives.warn(self._given["cpus-per-gpu"], "has no effect without a GPU")
        tasks = 1 if "overcommit" in self._directives else self._processes
        cpus = self._cpus_per_task * tasks
        if self._cpus_per_gpu and self._gpu:
            cpus = max(self._cpus_per_gpu * self._gpu, tasks)
        if least := self._directives.peek("mincpus"):
            return max(cpus, tasks, least.parse(_values.count))
        return cpus

    def _node_memory(self) -> int:
        if not (name := next((name for name in _MEMORY if name in self._given), "")):
            return 0
        size = self._directives.value(name, _values.mebibytes) or 0
        if name == "mem-per-gpu" and size and not self._gpu:
            raise self._error("needs a GPU; ask for one, or write --mem", name)
        if not size:  # all of the node's
            self.for_slurm.append(self._given[name])
            self._unused.add(name)
        times = {"mem": 1, "mem-per-cpu": self._cpu or self._processes, "mem-per-gpu": self._gpu}
        return size * times[name]

    def _ratio(self, whole: int, part: int, name: str, of: str) -> int:
        if whole % part:
            raise self._error(f"{whole} is not a multiple of {of}, {part}", name)
        return whole // part

    def _error(self, message: str, *names: str) -> InputError:
        """About the first of these that the script gave."""
        given = [self._given[name] for name in names if name in self._given]
        return given[0].error(message) if given else InputError(message)


def _share(total: int, parts: int) -> int:
    return -(-total // parts)


def _line(directive: Directive) -> int:
    return directive.line


def _least(text: str) -> int:
    return 1 if text in ("", "*") else _values.count(re.sub("-.*", "", text) or text)
