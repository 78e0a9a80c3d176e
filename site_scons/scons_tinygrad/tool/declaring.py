"""What the builders share: their profile, their files, a model's request, and declaring the tasks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import SCons.Node.FS

from .. import profiles
from ..backends import choice
from ..errors import Error, choices
from ..formats import onnx_file
from ..formats.artifact import Kind, manifest_path
from ..formats.precision import Precision
from ..host import machine
from ..profiles import Profile
from ..request import Request
from . import action, arguments, settings
from . import project as projects
from .compile_task import CompileTask
from .split_task import SplitTask


def profile_of(env: Any, name: Any = None) -> Profile:
    name = name or settings.value_of(env, "TINYGRAD_PROFILE")
    if name is None:
        name, note = machine.default_profile(machine.architecture())
        if note:
            projects.of(env).say_once(note)
    profile = profiles.resolve(str(name).strip(), settings.derived_profiles(env))
    optimize = settings.value_of(env, "TINYGRAD_OPTIMIZE")
    return (
        profile
        if optimize is None or settings.is_on("TINYGRAD_OPTIMIZE", optimize) or profile.names_a_family
        else replace(profile, optimize=False)
    )


def target_and_source(env: Any, target: Any, source: Any, suffix: str) -> tuple[Any, Any, Path]:
    """The target's node, the node that SCons should wait for, and the model's real path."""
    if source is None:
        target, source = None, target
    if source is None:
        raise Error("no model was given. Name an ONNX file.")
    node = arguments.file_node(env, source)
    if node.name.endswith(".chunkmanifest"):
        node = node.dir.File(node.name.removesuffix(".chunkmanifest"))
    stem = node.name[: -len(".onnx")] if node.name.lower().endswith(".onnx") else node.name
    final = arguments.file_node(env, target) if target is not None else node.dir.File(f"./{stem}{suffix}")
    if final.name.endswith((".parts", ".chunkmanifest")):
        final = final.dir.File(final.name.rpartition(".")[0])
    # VariantDir copies a model, but not its external data or its chunks.
    original = Path(node.srcnode().abspath)
    if not node.has_builder() and (onnx_file.exists(original) or node.srcnode().has_builder()):
        node = node.srcnode()
    if final.abspath == node.abspath:
        raise Error("the target is the model itself. Name another target.")
    path = Path(node.abspath)
    chunked = not node.has_builder() and not path.exists() and onnx_file.exists(path)
    return final, env.fs.File(str(onnx_file.chunk_manifest(path))) if chunked else node, path


def target_and_models(
    env: Any, target: Any, source: Any, entries: Any, suffix: str
) -> tuple[Any, list[Any], Path | dict[str, Path]]:
    """As `target_and_source`, for a builder that also takes `entries`. Their paths then come by name."""
    if entries is None:
        final, node, path = target_and_source(env, target, source, suffix)
        return final, [node], path
    if target is None or source is not None or arguments.file_node(env, target).name.lower().endswith(".onnx"):
        raise Error("`entries` names the models. Give only a target beside it, such as 'models/policy_tinygrad.pkl'.")
    found = {name: target_and_source(env, target, model, suffix) for name, model in arguments.entries(entries).items()}
    nodes = list(dict.fromkeys(node for _, node, _ in found.values()))
    return next(iter(found.values()))[0], nodes, {name: path for name, (_, _, path) in found.items()}


def name_of(env: Any, final: Any) -> str:
    path = Path(final.srcnode().abspath)
    return projects.of(env).relative(path) if path.is_relative_to(projects.of(env).top) else path.name


def declare(
    env: Any, request: Request, profile: Profile | None, final: Path, sources: list[Any], *, is_split: bool = False
) -> CompileTask:
    if profile and profile.compile_only:
        final, is_split = final.with_name(f"{final.name}.report.json"), False
    task = CompileTask(projects.of(env), env, request, profile, settings.read(env), final, is_split=is_split)
    targets = [task.artifact, *[manifest_path(task.artifact)] * task.has_manifest]
    if is_split:
        # The manifest stands for a pickle that is no product. openpilot fails on any node of over 50 MiB.
        targets = targets[-1:]
    sources = [*sources, *(node for path in request.sample_files.values() for node in _built(env.fs.Entry(str(path))))]
    uses_tinygrad = profile is not None and choice.chosen(profile, request.kind).needs_tinygrad
    action.declare(task, targets, sources, uses_tinygrad=uses_tinygrad, uses_gpu=task.uses_gpu)
    return task


def _built(node: Any) -> list[Any]:
    """Returns the node if the build makes it, or else what it makes inside. SCons gives every folder a builder."""
    if not isinstance(node, SCons.Node.FS.Dir):
        return [node] if node.has_builder() else []
    inside = (own for name, own in sorted(node.entries.items()) if name not in (".", ".."))
    return [node] if node.has_explicit_builder() else [found for own in inside for found in _built(own)]


def model_request(
    env: Any,
    kind: Kind,
    final: Any,
    onnx: Path | dict[str, Path],
    *,
    shapes: Any = None,
    state: Any = None,
    tolerance: Any = None,
    inputs: Any = None,
    known_good: Any = None,
    known_good_tolerance: Any = 1e-2,
    budget: Any = None,
    precision: Any = None,
    weights: Any = None,
    max_error: Any = None,
    outputs: Any = None,
    constants: Any = None,
    capacity: Any = None,
    images: Any = None,
) -> Request:
    def path(title: str, value: Any) -> Path | None:
        if value is None:
            return None
        node = (arguments.file_or_folder_node if title == "inputs" else arguments.file_node)(env, value)
        return Path((node if _built(node) else node.srcnode()).abspath)

    entries, entry_files = onnx if isinstance(onnx, dict) else {}, {}
    for title, given in (("inputs", inputs), ("known_good", known_good)) if entries else ():
        example = f"{{{next(iter(entries))!r}: 'samples.npz'}}, with a file for each entry that has one"
        for name, file in arguments.mapping(title, {} if given is None else given, example).items():
            if name not in entries:
                raise Error(f"{title} names {name!r}, which is not an entry. {choices(name, entries)}")
            entry_files[f"{title}/{name}"] = path(title, file)
    request = Request(
        kind,
        name_of(env, final),
        next(iter(onnx.values())) if isinstance(onnx, dict) else onnx,
        entries=entries,
        entry_files={key: file for key, file in entry_files.items() if file},
        shapes=arguments.shapes(shapes),
        size_lists=arguments.size_lists(shapes),
        size_ranges=arguments.size_ranges(shapes),
        state=arguments.state(state),
        tolerance=arguments.tolerances(tolerance),
        inputs=None if entries else path("inputs", inputs),
        known_good=None if entries else path("known_good", known_good),
        known_good_tolerance=arguments.tolerance("known_good_tolerance", known_good_tolerance),
        budget=arguments.budget(budget),
        deadline=arguments.deadline(budget),
        precision=arguments.precision(precision),
        weights=arguments.weights(weights),
        max_error=arguments.max_error(max_error),
        outputs=arguments.outputs(outputs),
        constants=arguments.constants(constants),
        capacity=arguments.capacity(capacity),
        images=arguments.images(images),
    )
    if request.needs_splitting and kind not in (Kind.MODEL, Kind.LIBRARY):
        raise Error(
            "only TinygradModel and ModelLibrary take sizes that vary, and patterns. Give plain sizes and names."
        )
    if request.precision == Precision.INT8:
        _check_calibration(request)
    return request


def _check_calibration(request: Request) -> None:
    if request.weights:
        raise Error("precision='int8' has int8 weights already, and takes no `weights`. Give one of the two.")
    lacking = [name for name in request.entries if f"inputs/{name}" not in request.entry_files]
    if lacking or not (request.entries or request.inputs):
        whose = f" for the entry {lacking[0]!r}" if lacking else ""
        raise Error(f"precision='int8' needs frames to calibrate on. Give `inputs`{whose}, or use weights='int8'.")


def declare_split(task: SplitTask) -> list[Any]:
    targets = [task.artifact.with_name(f"{task.artifact.name}.{task.style}"), manifest_path(task.artifact)]
    return action.declare(
        task, targets, [node for part in task.made_from for node in part.targets], uses_tinygrad=False
    )
