"""Computes how many workers fit on a set of nodes, and how many CPUs each can get."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from distmc.errors import DistmcError

NodeResources = Sequence[Mapping[str, float]]  # one mapping of resource amounts per node


class WorkerResources(NamedTuple):
    """A number of identical workers, and the resources of each."""

    worker_count: int
    gpu: float  # 0, 1, or a fraction of one GPU
    cpu_count: int = 1

    def __str__(self) -> str:
        count = self.worker_count
        return f"{count} Ray Train worker{'s' * (count > 1)}, each with {self.format_bundle()}"

    def format_bundle(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.bundle.items())

    @property
    def bundle(self) -> dict[str, float]:
        """The placement group bundle of one worker."""
        return {"CPU": self.cpu_count} | ({"GPU": float(self.gpu)} if self.gpu else {})

    def count_slots(self, nodes: NodeResources) -> int:
        """Return how many bundles fit on `nodes`. A fractional GPU cannot span two devices."""
        per_gpu = int(round(1 / self.gpu, 6)) if self.gpu else 0
        by_cpu = (node.get("CPU", 0) // self.cpu_count for node in nodes)
        by_gpu = (node.get("GPU", 0) * per_gpu if self.gpu else inf for node in nodes)
        return sum(int(min(limits)) for limits in zip(by_cpu, by_gpu, strict=True))

    def require_capacity(self, nodes: NodeResources) -> None:
        """Raise `DistmcError` if `nodes` have fewer than `worker_count` slots."""
        count, slot_count = self.worker_count, self.count_slots(nodes)
        if slot_count < count:
            raise DistmcError(
                f"cannot schedule {count} worker{'s' * (count > 1)} of {self.format_bundle()} "
                f"each: the capacity is {slot_count}; lower --workers, or add nodes"
            )

    def maximize_cpus(self, nodes: NodeResources) -> "WorkerResources":
        """Return a copy with the largest `cpu_count` at which all workers still fit on `nodes`."""
        max_cpus = int(max((node.get("CPU", 0) for node in nodes), default=0))
        candidates = (self._replace(cpu_count=count) for count in range(max_cpus, 1, -1))
        return next((c for c in candidates if c.count_slots(nodes) >= self.worker_count), self)


def sum_resource(nodes: NodeResources, resource: str) -> int:
    return int(sum(node.get(resource, 0) for node in nodes))
