"""The phases of each kind of job, and the translation of their failures into one line."""

import contextlib
import errno
import functools
import gc
import importlib
import os
import sys
import traceback

from ..errors import Error, first_line
from ..formats import fingerprint
from ..formats.manifest import Device, Kind
from ..job import Job
from . import events

UNFORESEEN = 3  # the status of a phase that failed for no cause that we know
WINOGRAD_FAILED = 4


class WinogradFailed(Exception):
    """An artifact that uses Winograd's transform fails its verification, perhaps only because that rounds more."""


def of(job: Job) -> list[str]:
    if job.request.kind is Kind.METADATA:
        return ["metadata"]
    if job.request.kind is Kind.LIBRARY:
        return ["compile", "reference", "link", "verify"]
    if job.setup.beam:
        return ["compile"]
    return [
        *["kernels"] * job.has_own_cpu_kernels,
        "compile",
        *["reference", "verify"] * (not job.setup.profile.compile_only),
    ]


def start_method() -> str:
    """Apple's frameworks do not survive a fork."""
    return "spawn" if sys.platform == "darwin" else "fork"


def preload_for_all(job: Job) -> None:
    _preload(".handover", *["onnx"] * bool(job.request.onnx))


def preload_tinygrad(job: Job) -> None:
    _preload("..runtime.loader", ".session", ".calling", *["..adapter.lean_cpu"] * _can_be_lean(job))
    _preload(*["..adapter.open_cpu"] * (job.setup.profile.device == Device.CPU))
    _preload(*["..adapter.stand_in"] * job.setup.profile.cross)


def _can_be_lean(job: Job) -> bool:
    profile = job.setup.profile
    return profile.device == Device.CPU and profile.renderer in ("", "CLANG", "LLVM") and job.setup.lowers


def _preload(*modules: str) -> None:
    """What several phases need is imported once, before they fork. A phase reports what fails here."""
    gc.disable()
    with contextlib.suppress(Exception):
        for module in modules:
            importlib.import_module(module, __package__)
    gc.freeze()


def run(phase: str, job: Job) -> None:
    gc.enable()
    gc.set_threshold(50_000)  # lowering makes millions of small objects, and few cycles
    try:
        is_librarys = job.request.kind is Kind.LIBRARY and phase != "reference"
        importlib.import_module(f"{'.library' * is_librarys}.{phase}", __package__).run(job)
        if job.tinygrad_setup and "tinygrad" in sys.modules:
            _check_imports(job)
    except WinogradFailed as failure:
        print(failure, flush=True)
        sys.exit(WINOGRAD_FAILED)
    except Exception as error:
        traceback.print_exc()
        events.send(error=_explain(error, phase))
        sys.exit(1 if isinstance(error, Error | OSError | MemoryError) else UNFORESEEN)
    finally:
        if session := sys.modules.get(f"{__package__}.session"):
            session.close()


def _explain(error: Exception, phase: str) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. Free some space, and run scons again."
    if isinstance(error, MemoryError):
        return "out of memory. Lower -j, or build on a larger machine."
    if isinstance(error, ModuleNotFoundError):
        return f"the Python package {error.name} is not installed. Install it."
    return f"the {phase} phase failed with {type(error).__name__}: {first_line(error)}. {remedy_for(phase)}"


def remedy_for(phase: str) -> str:
    return "Try TINYGRAD_OPTIMIZE=0." if phase == "kernels" else "Try another tinygrad or profile."


def _check_imports(job: Job) -> None:
    """A file outside the digest could change without a rebuild."""
    folder = os.path.realpath(job.setup.tinygrad_folder)
    hashed = set(fingerprint.source_files(job.setup.tinygrad_folder, job.setup.tinygrad.scope))
    real_path = functools.cache(os.path.realpath)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tinygrad" and (file := getattr(module, "__file__", None)):
            package, *inside = file.rsplit(os.sep, name.count(".") + file.endswith("__init__.py"))
            if real_path(package) != folder:
                raise Error(f"Python imports tinygrad from {package}, not from {folder}. Uninstall that one.")
            if (relative := "/".join(inside)) not in hashed:
                raise Error(
                    f"this tinygrad imports {relative}, which the digest leaves out. "
                    "Derive a profile with hash_all_of_tinygrad=True."
                )
