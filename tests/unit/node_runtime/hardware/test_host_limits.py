"""Limits read from made-up cgroup trees."""

import pytest

from node_runtime.hardware import host_limits


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return write


def test_an_ancestor_limits_a_version_2_group(cgroups):
    cgroups(
        {
            "own": "0::/pod/container\n",
            "pod/container/memory.max": "max\n",
            "pod/container/memory.current": "100\n",
            "pod/container/cpu.max": "max 100000\n",
            "pod/memory.max": "9000\n",
            "pod/memory.current": "5000\n",
            "pod/memory.stat": "anon 3000\ninactive_file 1500\n",
            "pod/cpu.max": "250000 100000\n",
        }
    )
    assert (host_limits.available_host_memory(), host_limits.usable_cores()) == (5500, 3)


def test_a_version_1_container_sees_its_group_at_the_root(cgroups):
    cgroups(
        {
            "own": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "memory/memory.limit_in_bytes": "9000\n",
            "memory/memory.usage_in_bytes": "2000\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        }
    )
    assert (host_limits.available_host_memory(), host_limits.usable_cores()) == (7000, 1)


def test_without_cgroups_the_host_is_the_limit(cgroups):
    assert host_limits.available_host_memory() > 1 << 20
    assert host_limits.usable_cores() == 8
