"""A container's limits, and an affinity mask."""

import pytest
import torch

import hf_ahsd
from hf_ahsd.support import cpus
from hf_ahsd.support.control_groups import cpu_quotas, memory_rooms
from hf_ahsd.support.free_memory import free_memory
from tests import tiny


def write(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/box", "box", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/outside",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_memory_counts_and_its_page_cache_does_not(tmp_path, line, folder, names):
    assert memory_rooms(tmp_path) == []
    group, (limit, use, cache) = tmp_path / "sys/fs/cgroup" / folder, names
    write(tmp_path, {"proc/self/cgroup": f"2:cpu:/\n{line}\n"})
    stat = f"{cache} 50\n{cache.replace('inactive', 'active')} 150\n"
    write(group, {limit: "1000\n", use: "700\n", "memory.stat": f"anon 500\n{stat}"})
    assert memory_rooms(tmp_path) == [500]
    write(group, {limit: "max\n"})
    assert memory_rooms(tmp_path) == []


@pytest.mark.parametrize(
    ("quota", "expected"), [(200_000, [2]), (250_000, [2]), (50_000, [1]), (None, [])]
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_quota_counts_in_whole_cpus_from_any_group_above(tmp_path, version, quota, expected):
    line = "3:cpu,cpuacct:/pod/box" if version == 1 else "0::/pod/box"
    files = {
        "cpu,cpuacct/pod/cpu.cfs_quota_us": f"{quota or -1}\n",
        "cpu,cpuacct/pod/cpu.cfs_period_us": "100000\n",
        "pod/cpu.max": f"{quota or 'max'} 100000\n",
    }
    write(tmp_path, {"proc/self/cgroup": f"5:cpuset:/pod\n{line}\n"})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quotas(tmp_path) == expected


def test_cpus_that_share_a_core_count_once(tmp_path):
    assert cpus.physical_cores({0, 1, 4}, tmp_path) == 3
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    write(tmp_path / "sys/devices/system/cpu", siblings)
    assert cpus.physical_cores({0, 1, 4}, tmp_path) == 2


@pytest.fixture
def six_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("six_threads")
@pytest.mark.parametrize("way", ["generate", "batching", "generate_batch"])
@pytest.mark.parametrize(("mask", "quota", "used"), [(64, 2, 2), (4, None, 2), (6, 8, 6)])
def test_a_call_takes_the_threads_that_can_run(model, monkeypatch, way, mask, quota, used):
    monkeypatch.setattr(cpus, "allowed_cpus", lambda: range(mask))
    monkeypatch.setattr(cpus, "physical_cores", lambda allowed: len(allowed) // 2)
    monkeypatch.setattr(cpus, "cpu_quota", lambda: quota)
    seen = set()

    def watch(ids, scores):
        seen.add(torch.get_num_threads())
        return scores

    with hf_ahsd.enable(model, continuous_batching=way == "batching"):
        if way == "generate_batch":
            hf_ahsd.generate_batch(
                model, [[1, 2]], progress=False, max_new_tokens=3, logits_processor=lambda: [watch]
            )
        else:
            model.generate(**tiny.batch([4]), max_new_tokens=3, logits_processor=[watch])
    assert (seen, torch.get_num_threads()) == ({used}, 6)


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda:1"])
def test_only_the_models_own_device_is_asked_for_its_memory(device, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: asked.append(gpu) or (7, 9))
    free = free_memory(device := torch.device(device))
    assert (asked, free == 7) == (([device], True) if device.type == "cuda" else ([], False))
