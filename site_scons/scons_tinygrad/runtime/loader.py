"""Checks an artifact's format, hashes and target, and only then opens it."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..adapter.spare_buffers import forget_spare_buffers
from ..errors import DeviceError, Error, choices, whole_number
from ..formats import manifest as manifests
from ..formats import parts, publish
from ..formats.artifact import Device, Kind, artifact_of, manifest_path
from ..formats.manifest import GENERATOR, Manifest
from ..host import cores, cpu
from ..library import targets
from ..verify import vectors
from . import locking, mapping, opencl_engine, program_engine, variants
from .binding import Instance, ProgramFile
from .engine import Engine
from .model import Model
from .program_engine import ProgramEngine
from .tensor_bridge import bridge

MAX_THREADS, MAX_SEED = 256, (1 << 64) - 1
DEFAULT_THREADS = 4  # more would take the cores of a robot's other daemons

os.register_at_fork(after_in_child=forget_spare_buffers)


def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    allow_other_tinygrad: bool = False,
    part: str | None = None,
    seed: int = 0,
) -> Model:
    artifact, seed = artifact_of(Path(path)), whole_number("seed", seed, 0, MAX_SEED)
    threads = (
        min(cores.count(), DEFAULT_THREADS) if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
    )
    if not artifact.parent.is_dir():
        raise Error(f"{artifact}: no such folder. Check the path.")
    with locking.LOADING, publish.reading(artifact):
        if artifact.suffix == ".thneed":
            return _thneed(artifact, part)
        whole = manifests.read(artifact)
        labels = [own.variant.label for own in whole.variants]
        if part is not None and any(labels):
            if part not in labels:
                raise Error(f"{artifact}: it has no part {part!r}. {choices(part, labels)}")
            model = _seeded(_checked_and_opened(artifact, whole, None, threads, allow_other_tinygrad), seed)
            return model._variants()[labels.index(part)]
        if part is not None and not whole.warps:
            raise Error(f"{artifact}: only a thneed can run in halves. Leave `part` out.")
        if part is not None and part not in list(whole.warps):
            raise Error(f"{artifact}: it has no warp {part!r}. {choices(part, whole.warps)}")
        return _seeded(_checked_and_opened(artifact, whole, part, threads, allow_other_tinygrad), seed)


def _thneed(artifact: Path, part: str | None) -> Model:
    """A file of ours has a manifest beside it. Any other stands alone."""
    from . import thneed_engine

    manifest = manifests.read(artifact) if publish.locate(artifact, manifest_path(artifact).name).exists() else None
    model = thneed_engine.load(artifact, manifest, part)
    if part is None and manifest:
        try:
            _check_what_the_driver_compiled(model, manifest)
        except Error as error:
            raise Error(f"{artifact}: {error}") from None
    return model


def _seeded(model: Model, seed: int) -> Model:
    """A reset of any entry, at any size, starts the sequence again for all of them."""
    if drawing := [variant._engine for variant in model._variants() if GENERATOR in variant.state]:
        for own in (model, *model.entries.values(), *model._variants()):
            own._seed, own._drawing_engines = seed, drawing
        model.reset()
    return model


def _checked_and_opened(
    artifact: Path, whole: Manifest, camera: str | None, threads: int, allow_other_tinygrad: bool
) -> Model:
    manifest = whole if camera is None else whole.of_warp(camera)
    with parts.checked_throughout(artifact, whole) as paths:
        check_cpu(artifact, manifest)
        if (device := manifest.target.device) != Device.CPU:
            locking.refuse_inherited(device, artifact)
        if manifest.tinygrad:
            from . import jit_loader

            return jit_loader.load(artifact, whole, camera, paths, allow_other_tinygrad=allow_other_tinygrad)
        if device != Device.CPU:
            locking.note_open(device)
        try:
            model = variants.model_of(str(artifact), manifest, _engines_for(artifact, whole, manifest, paths, threads))
            if device != Device.CPU and manifest.kind != Kind.LIBRARY:  # which tests itself
                _check_what_the_driver_compiled(model, manifest)
            return model
        except DeviceError as error:
            raise Error(f"{artifact}: built for {device} {manifest.target.arch}, and {error}") from None
        except (Error, OSError) as error:
            raise Error(f"{artifact}: {error}") from None


def _check_what_the_driver_compiled(model: Model, whole: Manifest) -> None:
    """The build may never have seen this driver. These steps also finish any work that it has put off."""
    try:
        for variant, manifest in zip(model._variants(), whole.variants):
            # One runs every kernel. A later one fills any growing state, which for a decoder takes seconds.
            if manifest.vectors:
                vectors.check(variant._padded(), dataclasses.replace(manifest, vectors=manifest.vectors[:1]))
    except Error as error:
        raise Error(
            f"its test vectors fail with this GPU's driver: {error}. Upgrade the driver, or use another profile."
        ) from None
    model.reset()


def _engines_for(
    artifact: Path, whole: Manifest, manifest: Manifest, paths: list[Path], threads: int
) -> Sequence[Engine]:
    if manifest.kind == Kind.LIBRARY:
        from .library_engine import Library

        if manifest.target.platform != (here := targets.this_platform()):
            raise Error(f"built for {manifest.target.platform}, and this is {here}. Build it for this machine.")
        return Library(paths[0], manifest, threads, *paths[1:]).engines()
    if "tinygrad" in sys.modules and manifest.target.device == Device.CPU:
        # The program may go on to make Tensors, on a robot with no compiler.
        with locking.TINYGRAD, contextlib.suppress(Exception):
            bridge().open(Device.CPU)
    file, chunks = mapping.program_in(paths, whole.pieces, manifest)
    return program_engines(file, manifest, threads, chunks)


def program_engines(
    file: ProgramFile, manifest: Manifest, threads: int, chunks: mapping.MappedChunks | None = None
) -> Sequence[ProgramEngine]:
    if manifest.target.device == Device.CUDA:
        from .cuda import engine as cuda_engine

        return cuda_engine.engines_for(file, manifest, threads)
    if manifest.target.device == Device.CL:
        return opencl_engine.engines_for(file, manifest)
    return program_engine.engines_for(Instance(file, threads, Error), manifest, chunks.check if chunks else None)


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
