"""`ModelLibrary`: a library, its header and, on request, an installed copy."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import Error, whole_number
from ..formats import manifest as manifests
from ..formats.artifact import MAX_EMBEDDED_BYTES, Device, Kind, weights_path
from ..library import header, names, packages, targets
from . import action, arguments, declaring, settings
from . import project as projects
from .compile_task import CompileTask
from .install_task import InstallTask
from .text_task import TextTask


def library(
    env: Any,
    target: Any = None,
    source: Any = None,
    *,
    profile: Any = None,
    shared: Any = False,
    install: Any = None,
    entries: Any = None,
    embedded_bytes: Any = MAX_EMBEDDED_BYTES,
    **keywords: Any,
) -> list[Any]:
    chosen = targets.for_a_library(declaring.profile_of(env, profile))
    named, nodes, onnx = declaring.target_and_models(env, target, source, entries, "")
    suffix = targets.suffix_of(chosen, shared=settings.is_on("shared", shared))
    stem = _stem(named.name, suffix) if target is not None and (entries or source is not None) else named.name
    final = named.dir.File(f"./lib{stem}{suffix}")
    if not stem:
        raise Error(f"the target {named.name} has no name after 'lib'. Give it one, such as libx{suffix}.")
    if names.prefix_of(final.name) in names.OF_THE_C_LIBRARY:
        raise Error(f"C's own library has functions with the prefix {stem + '_'!r}. Name another target.")
    for name in filter(names.is_taken, entries or ()):
        raise Error(f"in C, the name {name!r} is taken. Give that entry another.")
    request = declaring.model_request(env, Kind.LIBRARY, final, onnx, **keywords)
    request = replace(request, embedded_bytes=whole_number("embedded_bytes", embedded_bytes, 0, MAX_EMBEDDED_BYTES))
    task = declaring.declare(env, request, chosen, Path(final.abspath), nodes)
    # Only the compile tells whether there is a file of weights, so it is no target. The task's record watches it.
    env.Clean(final, str(weights_path(task.artifact)))
    final.attributes.shared = 1  # its code is position-independent, so SCons may link it into a shared library
    header_node = _header(env, task, named.dir.File(f"./{stem}.h"))
    if install is not None:
        _install(env, task, header_node, settings.path_of(env, arguments.prefix(install)))
    return [final, header_node]


def _stem(target: str, suffix: str) -> str:
    """As for SCons's own libraries, `x` is short for `libx.a`."""
    if not target.endswith(names.SUFFIXES):
        return target.removeprefix("lib")
    if not target.endswith(suffix):
        raise Error(f"the target is {target}, and this library ends with {suffix}. Mend the name or `shared`.")
    return names.stem_of(target)


def _header(env: Any, task: CompileTask, node: Any) -> Any:
    """The static and the shared library of one model have one."""
    description = replace(task.request, name=""), task.profile
    if getattr(node.attributes, "tinygrad_library", None) != description:
        text = TextTask(
            task.project,
            env,
            Path(node.abspath),
            declaring.name_of(env, node),
            lambda: header.text_of(manifests.read(task.artifact)),
        )
        action.declare(text, [text.artifact], task.targets, uses_tinygrad=False)
        text.made_from, node.attributes.tinygrad_library = [task], description
    return node


def _install(env: Any, task: CompileTask, header_node: Any, prefix: Path) -> None:
    file = task.artifact.name
    if not re.fullmatch(r"[\w.+-]+", file, re.ASCII):
        raise Error(f"CMake and pkg-config cannot take the name {file}. Name a target of letters, digits, _ and -.")
    folders = {name: env.fs.Dir(str(prefix / name)) for name in ("lib", "include")}
    installed = env.Install(folders["lib"], task.targets[0]) + env.Install(folders["include"], header_node)
    companions = InstallTask(task, prefix)
    installed += action.declare(companions, [companions.artifact], task.targets, uses_tinygrad=False)
    env.Clean(companions.targets, str(weights_path(prefix / "lib" / file)))
    is_gpu = task.profile is not None and task.profile.device != Device.CPU
    for name, content in packages.files_for(file, opens_a_driver=is_gpu).items():
        text = TextTask(projects.of(env), env, prefix / name, name, content.__str__)
        installed += action.declare(text, [text.artifact], [], uses_tinygrad=False)
    env.Alias("install", installed)
