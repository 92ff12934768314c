"""How many cores this process may use. torch's own count ignores a container's CPU quota."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


@dataclass(frozen=True)
class Cores:
    count: int
    reason: str


def usable_cores() -> Cores:
    """The least of the affinity mask and the cgroups' quotas. Part of a core is dropped: its thread would stall all."""
    cores = _schedulable_cores()
    quota = _least_quota(_PROCESS)
    if quota is not None and quota < cores.count:
        return Cores(max(int(quota), 1), f"a cgroup's quota is {quota:g} of {cores.count} CPUs")
    return cores


def binds_threads() -> bool:
    """If OpenMP does, it narrows the main thread's mask to one core, so that mask is not the process's."""
    return any(os.environ.get(name, "false").lower() != "false" for name in _BINDING_VARIABLES)


def _schedulable_cores() -> Cores:
    total = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity") and not binds_threads():
        allowed = len(os.sched_getaffinity(os.getpid()))
        if allowed < total:
            return Cores(allowed, f"the affinity mask allows {allowed} of {total} CPUs")
    return Cores(total, f"the machine has {total} {'CPU' if total == 1 else 'CPUs'}")


@cache
def _least_quota(process: Path) -> float | None:
    """In CPUs, among the process's cgroups and all their ancestors."""
    try:
        folders = list(_cgroup_folders(process))
    except (OSError, ValueError):
        return None
    quotas = [quota for quota in map(_quota_in, folders) if quota is not None]
    return min(quotas, default=None)


def _cgroup_folders(process: Path) -> Iterator[Path]:
    """Those of the process's cgroups that can limit CPU time, and of their ancestors as far as they are mounted."""
    groups = _own_groups(process)
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind not in groups:
            continue
        root, mount_point = map(_unescape, mount.split(" ")[3:5])
        if kind == "cgroup" and "cpu" not in filesystem.rpartition(" ")[2].split(","):
            continue
        if groups[kind].is_relative_to(root):
            below = groups[kind].relative_to(root)
            for ancestor in (below, *below.parents):
                yield Path(mount_point, ancestor)


def _own_groups(process: Path) -> dict[str, PurePosixPath]:
    """By the type of their filesystem: version 2's only group, and that of version 1's CPU controller."""
    groups = {}
    for line in (process / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    return groups


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _quota_in(folder: Path) -> float | None:
    """For no limit, version 2 writes `max` and version 1 writes -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:
                return quota / period
    return None
