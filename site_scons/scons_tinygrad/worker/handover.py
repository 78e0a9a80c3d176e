"""What a job's phases pass to each other, through its scratch folder."""

import contextlib
import pickle
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..cache.kernels import KernelCache
from ..formats.files import replacing
from ..formats.manifest import Device, Interface, Kind
from ..host import cores
from ..job import Job
from ..verify.cases import Case
from ..verify.plan import Plan

_INTERFACE_FILE, _WINOGRAD_FILE, _PLAN_FILE = "interface", "winograd", "plan"
TWINS_FILE = "twins"
_POLL_SECONDS = 0.005
_LARGEST_KEPT_PLAN = 128 << 20


def clear(job: Job) -> None:
    for name in (_INTERFACE_FILE, _WINOGRAD_FILE, _PLAN_FILE, TWINS_FILE):
        (job.scratch / name).unlink(missing_ok=True)


def give_interface(job: Job, interface: Interface, halves: frozenset[str]) -> None:
    """As soon as the compile knows it, for the reference is waiting."""
    _give(job.scratch / _INTERFACE_FILE, (interface, halves))


def await_interface(job: Job) -> tuple[Interface, frozenset[str]]:
    """With the names that the model declares as halves."""
    return _take(job.scratch / _INTERFACE_FILE)


def give_cpu_kernels(job: Job, names: Iterable[str]) -> None:
    _give(job.scratch / _WINOGRAD_FILE, any(name.startswith("winograd") for name in names))


def uses_winograd(job: Job) -> bool:
    """In floats. It waits until the kernels are chosen."""
    is_cpu_library = job.request.kind is Kind.LIBRARY and job.tools.profile.device == Device.CPU
    if not (job.has_own_cpu_kernels or is_cpu_library):
        return False
    return _take(job.scratch / _WINOGRAD_FILE)


def cores_after_compile(job: Job, wanted: int) -> contextlib.AbstractContextManager[int]:
    """Until the compile has written its artifact, the free cores are left to it."""
    return cores.borrow(job.lock_folder, wanted if job.output.exists() else 0)


def give_plan(job: Job, plan: Plan, known_good: list[Case], *, keep: bool) -> None:
    path = job.scratch / _PLAN_FILE
    _give(path, (plan, known_good))
    if kept := job.kept_plan:
        shutil.rmtree(kept.folder, ignore_errors=True)
        if keep and path.stat().st_size <= _LARGEST_KEPT_PLAN:
            KernelCache(kept.folder, kept.key).put(_PLAN_FILE, path.read_bytes())


def give_kept_plan(job: Job) -> bool:
    """Whether there was one."""
    if data := job.kept_plan and KernelCache(job.kept_plan.folder, job.kept_plan.key).get(_PLAN_FILE):
        with replacing(job.scratch / _PLAN_FILE) as file:
            file.write(data)
    return bool(data)


def await_plan(job: Job) -> Path:
    return _awaited(job.scratch / _PLAN_FILE)


def take_plan(job: Job) -> tuple[Plan, list[Case]]:
    return _take(job.scratch / _PLAN_FILE)


def _give(path: Path, value: object) -> None:
    with replacing(path) as file:
        pickle.dump(value, file, protocol=5)


def _take(path: Path) -> Any:
    with _awaited(path).open("rb") as file:
        return pickle.load(file)


def _awaited(path: Path) -> Path:
    """If the phase that writes it fails first, the whole job is killed."""
    while not path.exists():
        time.sleep(_POLL_SECONDS)
    return path
