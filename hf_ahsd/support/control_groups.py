"""A container's limits on Linux, which the system's own figures for CPUs and memory ignore."""

import contextlib
from collections.abc import Callable
from pathlib import Path

ROOT = Path("/")


def memory_rooms(root: Path = ROOT) -> list[int]:
    """The bytes that each group around this process has left. Cached files give way on demand."""

    def room(group: Path, limit: str, use: str, prefix: str) -> int:
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        cached = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        return _number(group / limit) - _number(group / use) + cached

    return _limits(
        root,
        "memory",
        lambda group: room(group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        lambda group: room(group, "memory.max", "memory.current", ""),
    )


def cpu_quotas(root: Path = ROOT) -> list[int]:
    """The whole CPUs that each group around this process can keep busy, and at least one."""

    def in_version_1(group: Path) -> int:
        return _whole_cpus(
            _number(group / "cpu.cfs_quota_us"), _number(group / "cpu.cfs_period_us")
        )

    def in_version_2(group: Path) -> int:
        return _whole_cpus(*map(int, (group / "cpu.max").read_text().split()))

    return _limits(root, "cpu", in_version_1, in_version_2)


def _whole_cpus(quota: int, period: int) -> int:
    if quota < 0:
        raise ValueError("there is no quota")
    return max(quota // period, 1)


def _number(file: Path) -> int:
    return int(file.read_text())


def _limits(
    root: Path,
    controller: str,
    in_version_1: Callable[[Path], int],
    in_version_2: Callable[[Path], int],
) -> list[int]:
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            read = in_version_1 if controllers else in_version_2
            top, own = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # as for a limit of "max"
                    limits.append(read(top / group))
    return limits
