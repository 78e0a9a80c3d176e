"""Checks an artifact's format, hashes and target, and only then opens it."""

import contextlib
import os
import sys
from pathlib import Path

from ..adapter.spare_buffers import forget_spare_buffers
from ..errors import DeviceError, Error, choices, whole_number
from ..formats import manifest as manifests
from ..formats import parts, publish
from ..formats.artifact import Device, Kind, artifact_of
from ..formats.manifest import Manifest
from ..host import cores, cpu
from . import locking, mapping
from .binding import Instance, ProgramFile
from .engine import Engine
from .model import Model
from .program_engine import CpuEngine
from .tensor_bridge import bridge

MAX_THREADS = 256
DEFAULT_THREADS = 4  # more would take the cores of a robot's other daemons

os.register_at_fork(after_in_child=forget_spare_buffers)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    allow_other_tinygrad: bool = False,
    part: str | None = None,
) -> Model:
    artifact = artifact_of(Path(path))
    threads = (
        min(cores.count(), DEFAULT_THREADS) if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
    )
    if not artifact.parent.is_dir():
        raise Error(f"{artifact}: no such folder. Check the path.")
    with locking.LOADING, publish.reading(artifact):
        if artifact.suffix == ".thneed":
            from . import thneed_engine

            return thneed_engine.load(artifact, part)
        whole = manifests.read(artifact)
        if part is not None and not whole.warps:
            raise Error(f"{artifact}: only a thneed can run in halves. Leave `part` out.")
        if part is not None and part not in list(whole.warps):
            raise Error(f"{artifact}: it has no warp {part!r}. {choices(part, whole.warps)}")
        manifest = whole if part is None else whole.of_warp(part)
        with parts.checked_throughout(artifact, whole) as paths:
            check_cpu(artifact, manifest)
            if (device := manifest.target.device) != Device.CPU:
                locking.refuse_inherited(device, artifact)
            if manifest.tinygrad:
                from . import jit_loader

                return jit_loader.load(artifact, whole, part, paths, allow_other_tinygrad=allow_other_tinygrad)
            if device != Device.CPU:
                locking.note_open(device)
            try:
                return Model._of(str(artifact), manifest, _engine_for(artifact, whole, manifest, paths, threads))
            except DeviceError as error:
                raise Error(f"{artifact}: built for {device} {manifest.target.arch}, and {error}") from None
            except (Error, OSError) as error:
                raise Error(f"{artifact}: {error}") from None


def _engine_for(artifact: Path, whole: Manifest, manifest: Manifest, paths: list[Path], threads: int) -> Engine:
    if manifest.kind == Kind.LIBRARY:
        from .library_engine import LibraryEngine

        if artifact.suffix == ".a":
            raise Error("only a program that links a static library can run it. Build it with shared=True.")
        return LibraryEngine(paths[0], manifest, threads)
    if "tinygrad" in sys.modules and manifest.target.device == Device.CPU:
        # The program may go on to make Tensors, on a robot with no compiler.
        with locking.TINYGRAD, contextlib.suppress(Exception):
            bridge().open(Device.CPU)
    file, chunks = mapping.program_in(paths, whole.pieces, manifest)
    return program_engine(file, manifest, threads, chunks)


def program_engine(
    file: ProgramFile, manifest: Manifest, threads: int, chunks: mapping.MappedChunks | None = None
) -> Engine:
    if manifest.target.device == Device.CUDA:
        from .cuda.engine import CudaEngine

        return CudaEngine(file, manifest, threads)
    return CpuEngine(Instance(file, threads, Error), manifest, chunks.check if chunks else None)


def check_cpu(artifact: Path, manifest: Manifest) -> None:
    if manifest.target.device != Device.CPU:
        return
    wanted, here = manifest.target.arch, f"{cpu.machine()} ({cpu.name()})"
    if wanted.partition(",")[0] != cpu.machine():
        raise Error(
            f"{artifact}: built for {wanted}, and this machine is {here}. Build it with a profile for this machine."
        )
    if missing := sorted(set(manifest.target.cpu_features) - set(cpu.features())):
        raise Error(
            f"{artifact}: built for {wanted}, and this machine, {here}, lacks {', '.join(missing)}. "
            "Build it here, or with a profile for this CPU."
        )
