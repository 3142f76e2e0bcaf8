"""The thread count, under a mock affinity and mock cgroup files."""

import os

import pytest

from sot.backend.executors import threads

V1 = "4:cpu,cpuacct:/pod/app", "cgroup"
V2 = "0::/pod/app", "cgroup2"


@pytest.mark.parametrize(
    ("cgroup", "mount_root", "files", "expected"),
    [
        (V2, "/", {}, 6),
        (V2, "/", {"pod/app/cpu.max": "max 100000"}, 6),
        (V2, "/", {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2, "/", {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "50000 100000"}, 1),
        (V1, "/pod/app", {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"}, 2),
        (V1, "/pod/app", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_affinity_and_quota_cap_the_thread_count(
    tmp_path, monkeypatch, cgroup, mount_root, files, expected
):
    (membership, file_system), mount_point = cgroup, tmp_path / "mount"
    (mount_point / "pod/app").mkdir(parents=True)
    for name, text in files.items():
        (mount_point / name).write_text(f"{text}\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    mount = f"30 20 0:26 {mount_root} {mount_point} rw shared:4 - {file_system} cgroup rw\n"
    (tmp_path / "mountinfo").write_text(mount)
    monkeypatch.setattr(threads, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert threads.get_thread_count() == expected
