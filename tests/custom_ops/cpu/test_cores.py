import os

import pytest

from accelerate_awq.custom_ops.cpu import cores
from accelerate_awq.custom_ops.cpu.cores import Cores, usable_cores

WHOLE = Cores(16, "the machine has 16 CPUs")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sixteen CPUs, and a function that writes the process's cgroups. Their mount points have a space in them."""
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name in cores._BINDING_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write(groups, files, root="/"):
        (tmp_path / "cgroup").write_text(groups)
        (tmp_path / "mountinfo").write_text(
            "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"21 20 0:1 {root} {tmp_path}/c\\040g/v2 rw shared:4 - cgroup2 cgroup2 rw\n"
            f"22 20 0:2 {root} {tmp_path}/c\\040g/v1 rw - cgroup cgroup rw,cpu,cpuacct\n"
            f"23 20 0:3 {root} {tmp_path}/c\\040g/sets rw - cgroup cgroup rw,cpuset\n"
        )
        for name, content in files.items():
            file = tmp_path / "c g" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    return write


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


@pytest.mark.parametrize(
    ("groups", "root", "files", "count", "quota"),
    [
        ("0::/", "/", {"v2/cpu.max": "400000 100000"}, 4, "4"),
        ("0::/", "/", {"v2/cpu.max": "250000 100000"}, 2, "2.5"),
        ("0::/", "/", {"v2/cpu.max": "50000 100000"}, 1, "0.5"),
        ("0::/a/b", "/", {"v2/a/b/cpu.max": "max 100000", "v2/a/cpu.max": "300000 100000"}, 3, "3"),
        ("0::/a/b/c", "/", {"v2/a/b/cpu.max": "200000 100000", "v2/cpu.max": "800000 100000"}, 2, "2"),
        ("0::/a:b", "/", {"v2/a:b/cpu.max": "200000 100000", "v2/other/cpu.max": "100000 100000"}, 2, "2"),
        ("2:cpu,cpuacct:/a/b\n1:cpuset:/\n0::/", "/", version_1("v1/a/b", -1) | version_1("v1/a", 150_000), 3, "3"),
        ("2:cpu,cpuacct:/docker/id", "/docker/id", version_1("v1", 100_000) | version_1("sets", 50_000), 2, "2"),
    ],
)
def test_the_least_quota_of_any_ancestor_counts(machine, groups, root, files, count, quota):
    machine(groups, files, root)
    assert usable_cores() == Cores(count, f"a cgroup's quota is {quota} of 16 CPUs")


@pytest.mark.parametrize(
    ("groups", "root", "files"),
    [
        ("0::/", "/", {"v2/cpu.max": "max 100000"}),
        ("0::/", "/", {"v2/cpu.max": "3200000 100000"}),
        ("0::/", "/", {"v2/cpu.max": ""}),
        ("0::/ours", "/theirs", {"v2/cpu.max": "100000 100000"}),
        ("1:cpu,cpuacct:/", "/", version_1("v1", -1)),
        ("not a cgroup", "/", {}),
    ],
)
def test_a_quota_that_is_absent_loose_or_unreadable_limits_nothing(machine, groups, root, files):
    machine(groups, files, root)
    assert usable_cores() == WHOLE


def test_a_system_with_neither_cgroups_nor_masks(machine, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert usable_cores() == WHOLE


def test_the_affinity_mask_counts_where_it_is_tighter(machine, monkeypatch):
    machine("0::/", {"v2/cpu.max": "400000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 6})
    assert usable_cores() == Cores(3, "the affinity mask allows 3 of 16 CPUs")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert usable_cores() == Cores(4, "a cgroup's quota is 4 of 8 CPUs")


def test_a_main_thread_that_openmp_has_bound_is_not_taken_for_the_mask(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    assert usable_cores() == WHOLE
    monkeypatch.setenv("OMP_PROC_BIND", "FALSE")
    assert usable_cores().count == 1
