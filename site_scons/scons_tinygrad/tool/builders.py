"""The builders that `generate` adds. Each checks its arguments and declares tasks; none starts a process."""

import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import SCons.Errors

from .. import profiles
from ..errors import Error, choices, print_any_name, whole_number
from ..formats import frames, warp
from ..formats.artifact import Device, Kind
from ..host import toolchain
from ..request import Request
from . import action, arguments, declaring, settings
from . import project as projects
from .split_task import SplitTask

MAX_FRAME_SKIP = 100


def add_to(env: Any) -> None:
    print_any_name()
    for name, builder in _BUILDERS.items():
        env.AddMethod(_reporting(name, builder), name)


@functools.cache
def _arguments_of(builder: Callable[..., Any]) -> tuple[inspect.Signature, list[str]]:
    """With the names that a build file may use."""
    signature = inspect.signature(builder)
    of_request = inspect.signature(declaring.model_request).parameters if "keywords" in signature.parameters else ()
    names = dict.fromkeys([*signature.parameters, *of_request])
    return signature, [name for name in names if name not in ("env", "keywords", "kind", "final", "onnx")]


def _reporting(name: str, found: Callable[..., Any] | str) -> Callable[..., Any]:
    """SCons prints a UserError with no traceback, but would give our line for it, not the build file's."""

    def method(env: Any, *positional: Any, **keywords: Any) -> Any:
        builder = pkgutil.resolve_name(f"{__package__}.{found}") if isinstance(found, str) else found
        variables = {key: keywords.pop(key) for key in list(keywords) if key.isupper()}
        try:
            signature, known = _arguments_of(builder)
            for key in keywords.keys() - set(known):
                raise Error(f"unknown argument {key!r}. {choices(key, known)}")
            try:
                signature.bind(env, *positional, **keywords)
            except TypeError as error:
                raise Error(f"{error}. It takes {', '.join(known)}.") from None
            return builder(env.Override(variables), *positional, **keywords)
        except Error as error:
            subject = env.Flatten([positional[-1:], keywords.get("source", []), keywords.get("target", [])])[:1]
            caller = traceback.extract_stack(limit=3)[0]  # past SCons's method wrapper
            place = f"{projects.of(env).relative(caller.filename)}:{caller.lineno}"
            raise SCons.Errors.UserError(f"{place}: {name}({', '.join(map(str, subject))}): {error}") from None

    return method


def _metadata(
    env: Any,
    target: Any = None,
    source: Any = None,
    *,
    shapes: Any = None,
    outputs: Any = None,
    constants: Any = None,
    capacity: Any = None,
) -> list[Any]:
    final, node, onnx = declaring.target_and_source(env, target, source, "_metadata.pkl")
    request = declaring.model_request(
        env, Kind.METADATA, final, onnx, shapes=shapes, outputs=outputs, constants=constants, capacity=capacity
    )
    return declaring.declare(env, request, None, Path(final.abspath), [node]).targets


def _model(
    env: Any,
    target: Any = None,
    source: Any = None,
    *,
    profile: Any = None,
    optional: bool = False,
    chunk_bytes: Any = None,
    chunk_style: Any = "parts",
    entries: Any = None,
    **keywords: Any,
) -> list[Any]:
    final, nodes, onnx = declaring.target_and_models(env, target, source, entries, "_tinygrad.pkl")
    chosen, request = (
        declaring.profile_of(env, profile),
        declaring.model_request(env, Kind.MODEL, final, onnx, **keywords),
    )
    chunking = arguments.chunk_bytes(env, chunk_bytes), arguments.chunk_style(chunk_style)
    if (
        optional
        and chosen.interface == "USB"
        and not chosen.cross
        and not env.GetOption("clean")
        and not toolchain.has_usb_gpu()
    ):
        projects.of(env).say_once("no USB GPU is plugged in, so its models are skipped.")
        return []
    whole = declaring.declare(env, request, chosen, Path(final.abspath), nodes, is_split=True)
    if chosen.compile_only:
        return whole.targets
    return declaring.declare_split(SplitTask(whole, *chunking))


def _thneed(env: Any, target: Any = None, source: Any = None, *, profile: Any = None, **keywords: Any) -> list[Any]:
    final, node, onnx = declaring.target_and_source(env, target, source, ".thneed")
    if not final.name.endswith(".thneed"):
        raise Error(f"the target is {final.name}. The loader knows the format by its ending, so end it with .thneed.")
    request = declaring.model_request(env, Kind.THNEED, final, onnx, **keywords)
    return declaring.declare(env, request, _profile_of_thneed(env, profile), Path(final.abspath), [node]).targets


def _profile_of_thneed(env: Any, named: Any) -> profiles.Profile:
    """The environment's profile counts only if it is one of OpenCL's."""
    if named or settings.value_of(env, "TINYGRAD_PROFILE"):
        found = declaring.profile_of(env, named)
        if found.device == Device.CL and not found.compile_only:
            return replace(found, optimize=True, images=False)
        if named:
            raise Error(f"profile {found.name} builds no thneed. Use opencl, cross-opencl or one derived from them.")
    return profiles.THNEED


def _warp(env: Any, target: Any, geometry: warp.Warp, border: Any, profile: Any) -> list[Any]:
    if border is not None:
        geometry = replace(geometry, border=whole_number("border", border, 0, 255))
    final = arguments.file_node(env, target)
    return declaring.declare(
        env,
        Request(Kind.WARP, declaring.name_of(env, final), warp=geometry),
        declaring.profile_of(env, profile),
        Path(final.abspath),
        [],
    ).targets


def _driving_warp(
    env: Any,
    target: Any,
    *,
    camera: Any,
    size: Any = (512, 256),
    frame_skip: Any = 4,
    layout: Any = "padded",
    border: Any = None,
    profile: Any = None,
) -> list[Any]:
    skip = whole_number("frame_skip", frame_skip, 0, MAX_FRAME_SKIP)
    geometry = warp.Warp(frames.frame_of(camera, layout), *frames.sides("size", size, even=True), frame_skip=skip)
    if (skip + 1) * geometry.width * geometry.height * 3 // 2 > frames.MAX_FRAME_BYTES:
        raise Error(f"a queue of {skip + 1} frames of {size} is over 1 GiB. Lower size or frame_skip.")
    return _warp(env, target, geometry, border, profile)


def _luma_warp(
    env: Any,
    target: Any,
    *,
    camera: Any,
    size: Any = (1440, 960),
    layout: Any = "padded",
    border: Any = None,
    profile: Any = None,
) -> list[Any]:
    return _warp(
        env,
        target,
        warp.Warp(frames.frame_of(camera, layout), *frames.sides("size", size, even=False)),
        border,
        profile,
    )


def _bundle(env: Any, target: Any, source: Any, *, extras: Any = ()) -> list[Any]:
    from .bundle_task import BundleTask

    nodes, others = (
        arguments.built_nodes(env, source),
        [arguments.file_node(env, extra).srcnode() for extra in env.Flatten([extras])],
    )
    task = BundleTask(
        projects.of(env), env, Path(arguments.file_node(env, target).abspath), nodes, others, settings.read(env)
    )
    return action.declare(task, [task.artifact], [*nodes, *others], uses_tinygrad=False)


def _report(env: Any, target: Any, source: Any) -> list[Any]:
    from .report import ReportTask

    task = ReportTask(projects.of(env), env, Path(arguments.file_node(env, target).abspath))
    return action.declare(task, [task.artifact], arguments.built_nodes(env, source), uses_tinygrad=False)


# Those that are named are imported when a build file first calls them.
_BUILDERS: dict[str, Callable[..., Any] | str] = {
    "OnnxMetadata": _metadata,
    "TinygradModel": _model,
    "ModelLibrary": "library:library",
    "DrivingWarp": _driving_warp,
    "LumaWarp": _luma_warp,
    "Thneed": _thneed,
    "OpenpilotModels": "openpilot:models",
    "TinygradProfile": declaring.profile_of,
    "TinygradBundle": _bundle,
    "TinygradReport": _report,
}
