"""How many cores this process can keep busy. In a container that may be far fewer than it sees."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

TENSORFLOW_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_count() -> int:
    """The cores that it may run on, or its CPU quota rounded up if that is less."""
    return min([_visible_cores(), *_quotas()])


def thread_limits(*variables: str) -> dict[str, str]:
    """Settings for the libraries that would otherwise start a thread for each core they see."""
    if core_count() == _visible_cores():
        return {}
    return {name: os.environ.get(name, str(core_count())) for name in variables}


def own_seconds() -> float:
    """CPU time of this process and its children, in which instances and loads run."""
    times = os.times()
    seconds = time.process_time() + times.children_user + times.children_system
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(os.getpid()))  # 0 would be this thread, which may be pinned
    return os.cpu_count() or 1


@cache
def _quotas() -> list[int]:
    quotas = []
    for folder in _control_groups():
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                quotas.append(math.ceil(int(quota) / int(period)))
    return [quota for quota in quotas if quota > 0]  # version 1 writes -1 for none


def _control_groups() -> Iterator[Path]:
    """This process's groups and those above them, since each can set a quota."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))
