"""Opens an artifact that is a TinyJit, which needs the tinygrad that built it."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..errors import Error, first_line
from ..formats import fingerprint, parts
from ..formats.artifact import Device, Extras
from ..formats.manifest import Manifest, buffer_numbers
from ..host import cpu
from ..openpilot import containers, contracts, roles
from ..openpilot.containers import Container
from ..verify import vectors
from . import locking, tinygrad_devices, variants
from .engine import QueueEngine
from .model import Model
from .plain_engine import PlainEngine, RenumberingUnpickler, innermost


def load(artifact: Path, whole: Manifest, part: str | None, paths: list[Path], *, allow_other_tinygrad: bool) -> Model:
    manifest = whole if part is None else whole.of_warp(part)
    assert manifest.tinygrad is not None
    ours = _installed_tinygrad(manifest.tinygrad.scope)
    sides = f"built with {manifest.tinygrad}, and this is {ours}"
    if ours.digest == manifest.tinygrad.digest:
        model = _opened(artifact, whole, part, paths)
        if manifest.extras not in (None, Extras.ALL):
            _check_alone(artifact, model, manifest)
        return model
    if not allow_other_tinygrad:
        raise Error(
            f"{artifact}: {sides}. Run scons with this tinygrad, or install the one that built it. "
            "allow_other_tinygrad=True tries the artifact's test vectors instead."
        )
    try:
        model = _opened(artifact, whole, part, paths)
        _check_vectors(model, manifest)
    except Exception as error:
        raise Error(
            f"{artifact}: {sides}, with which it fails: {first_line(error)}. Run scons with this tinygrad."
        ) from None
    return model


def _check_vectors(model: Model, manifest: Manifest) -> None:
    for variant, own in zip(model._variants(), manifest.variants):
        vectors.check(variant._padded(), own)


def _check_alone(artifact: Path, model: Model, manifest: Manifest) -> None:
    """A plain pickle may have been given buffers that another one in this process already has."""
    try:
        _check_vectors(model, manifest)
    except Error as error:
        raise Error(f"{artifact}: its test vectors fail here: {error}. Load it in a process of its own.") from None


def _package_folder() -> Path:
    try:
        import tinygrad
    except ModuleNotFoundError as error:
        raise Error(f"{error.name} is not installed. Install the tinygrad that built the artifact.") from None
    return Path(tinygrad.__file__).parent


@functools.cache
def _installed_tinygrad(scope: str) -> fingerprint.Fingerprint:
    return fingerprint.of(_package_folder(), scope)


def _has_internals(manifest: Manifest) -> bool:
    """A manifest of format 1 does not say, and was built with them if its tinygrad has them."""
    return manifest.extras is Extras.ALL if manifest.extras else not fingerprint.is_before_july(_package_folder())


def _opened(artifact: Path, whole: Manifest, part: str | None, paths: list[Path]) -> Model:
    manifest = whole if part is None else whole.of_warp(part)
    with locking.TINYGRAD, contextlib.ExitStack() as settings:
        if _has_internals(manifest):
            from ..adapter import devices

            devices.allow_use_when(locking.holds_tinygrad)
        for other in (whole, *map(whole.of_warp, whole.warps)):  # all that the file holds is unpickled
            if other.tinygrad or other.target.device != Device.CL:
                _open_device(artifact, other)
        if _has_internals(manifest):
            settings.enter_context(devices.reading_binaries_of(manifest.target.device, manifest.flags))
            settings.enter_context(devices.from_any_thread())
        jits = jits_in(paths, whole, part)
        if cpu.machine() == "arm64" and _has_internals(manifest):
            devices.use_cache_flush(innermost(jits[0]))
        return variants.model_of(str(artifact), manifest, engines_for(jits, manifest))


def _open_device(artifact: Path, manifest: Manifest) -> None:
    name, wanted = manifest.target.device, manifest.target.arch.partition(",")[0]
    if name != Device.CPU:
        locking.refuse_inherited(name, artifact)
    try:
        device = tinygrad_devices.open_device(
            name, {"DEV": name} | manifest.flags, has_internals=_has_internals(manifest)
        )
    except Error as error:
        raise Error(f"{artifact}: built for {name} {wanted}, and this machine {error}") from None
    locking.note_open(name)
    if name != Device.CPU and (found := tinygrad_devices.generation(device)) != wanted:
        raise Error(f"{artifact}: built for {name} {wanted}, and this GPU is {found}. Build it for {found}.")


def engines_for(jits: Sequence[Any], whole: Manifest) -> list[QueueEngine]:
    kind: Callable[[Any, Manifest], QueueEngine] = PlainEngine
    if _has_internals(whole):
        from .jit_engine import JitEngine as kind
    engines = [kind(jit, manifest) for jit, manifest in zip(jits, whole.variants)]
    for engine in engines:
        engine.siblings = [other for other in engines if other is not engine]
    return engines


def jits_in(paths: Sequence[Path], whole: Manifest, part: str | None = None) -> list[Any]:
    """Returns each variant's JIT as openpilot would call it. `part` picks one of the warps that share the file."""
    role = roles.named(whole.role)
    content = _content(paths, whole.of_warp(part) if part else whole, role.container if role else Container.PICKLE)
    if whole.warps:
        return [content[contracts.camera_key(part) if part else contracts.POLICY_KEY]]
    if whole.variant.label:
        return [content[own.variant.label] for own in whole.variants]
    return [content[contracts.RUN_KEY] if role and role.is_described else content]


def _content(paths: Sequence[Path], manifest: Manifest, container: Container) -> Any:
    if manifest.has_tinygrads_container:
        return containers.checkouts_helpers(_package_folder())["load_pickle"](paths[0], out_of_band=True)
    unpickler: Any = functools.partial(RenumberingUnpickler, buffer_numbers(manifest.key))
    if _has_internals(manifest):
        from ..adapter.pickling import Unpickler as unpickler
    with parts.joined(paths) as file:
        if container is Container.PICKLE:
            return unpickler(file).load()
        opcodes = io.BytesIO(containers.read_opcodes(file))
        if container is Container.OUT_OF_BAND:
            return unpickler(opcodes, buffers=containers.read_buffers(file)).load()
        reader = unpickler(opcodes)
        if manifest.extras is None:  # format 1 kept its weights in the arena
            from ..adapter.pickling import arena_on

            arena = arena_on(manifest.target.device, file.read())
            reader.persistent_load = lambda place: arena.view(*place)
        return reader.load()
