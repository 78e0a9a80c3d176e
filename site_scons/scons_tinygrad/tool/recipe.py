"""Everything that shapes an artifact, the keys made from it, and a line that says how two recipes differ."""

import dataclasses
import json
import sys
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from .. import profiles
from ..backends import choice
from ..errors import Error
from ..formats import fingerprint, frame_folder, onnx_file, tuning
from ..formats.artifact import Device, Kind, Source
from ..formats.files import sha256_json
from ..formats.pinned import ITSELF, Pin
from ..host import cpu, machine, toolchain
from ..profiles import Profile
from ..request import Request, Setup, Toolset
from .project import Project
from .settings import Settings

_SHAPING_THE_WORK = ("warp", "shapes", "size_lists", "state", "outputs", "constants", "capacity", "images", "role")


class Recipe(NamedTuple):
    parts: dict[str, Any]
    shared_parts: dict[str, Any]  # that another machine's build must agree in
    sources: dict[str, tuple[Source, dict[str, Pin]]]  # with their pins, by entry. A lone model's name is empty
    source_bytes: int
    setup: Toolset | None
    tinygrad_files: dict[str, str]

    @property
    def shared_key(self) -> str:
        """What the remote cache and the manifest use."""
        return sha256_json(self.shared_parts)

    @property
    def local_key(self) -> str:
        return sha256_json(self.parts)


class _Tools(NamedTuple):
    setup: Toolset
    shared: dict[str, Any]  # what they add to the key of a cross-build
    host: dict[str, Any]  # and to that of any other
    tinygrad_files: dict[str, str]


def make(
    project: Project,
    request: Request,
    profile: Profile | None,
    settings: Settings,
    *,
    fresh: bool = False,
    is_for_tuning: bool = False,
) -> Recipe:
    """tinygrad's files are listed once in a run, unless `fresh`."""
    digests, sources, graphs, source_bytes = project.digests, {}, [], 0
    arguments = {key: value for key, value in dataclasses.asdict(request).items() if key not in ("onnx", "entry_files")}
    arguments["entries"] = list(request.entries)
    has_pictures = False
    for key, path in request.sample_files.items():
        if key.startswith("inputs") and path.is_dir():
            hashes = {name: digests.of(path / name) for name in frame_folder.names_in(path)}
            arguments[key] = frame_folder.digest_of(hashes)
            has_pictures |= any(map(frame_folder.is_picture, hashes))
        elif path.is_file():
            arguments[key] = digests.of(path)
        else:
            raise Error(f"{path}: no such file. Mend `{key.partition('/')[0]}` in the build file.")
    shared: dict[str, Any] = {"arguments": arguments, "scons-tinygrad": project.own_code}
    for entry, onnx in request.models.items():
        model = digests.of_model(onnx)
        side_files = {name: onnx_file.external_path(onnx, name) for name in model["external_data"]}
        source = Source(onnx.name, model["sha256"], {name: digests.of(path) for name, path in side_files.items()})
        pins = {ITSELF: Pin(source.sha256, digests.stamps_behind(onnx, model))}
        for name, sha256 in source.external_data.items():
            pins[name] = Pin(sha256, digests.stamps_behind(side_files[name], sha256))
        source_bytes += sum(path.stat().st_size for path in (*onnx_file.pieces(onnx), *side_files.values()))
        sources[entry] = source, pins
        graphs.append(model["graph"])
    if sources:
        shared |= {"graph": graphs, "weights": [[own.sha256, own.external_data] for own, _ in sources.values()]}
    host: dict[str, Any] = {}
    setup: Toolset | None = None
    files: dict[str, str] = {}
    if profile:
        records, model_id = _tuning_records(request, profile, settings), ""
        if profile.optimize is None and profile.device != Device.AMD:
            model_id = f"model_{sha256_json([graphs, [arguments[key] for key in _SHAPING_THE_WORK]])[:16]}"
            if not is_for_tuning and any(own.get(model_id, {}).get("optimize") for own in records.values()):
                profile = replace(profile, optimize=True)
        # Targets of one kind nearly all have the same.
        key = repr(wanted := (profile, settings, request.kind, request.role))
        found = (not fresh and project.tools.get(key)) or _tools(project, *wanted, fresh=fresh)
        project.tools.setdefault(key, found)
        setup, of_tools, host, files = found
        shared |= of_tools | {"tuning": sha256_json(records)}
        setup = replace(setup, tuning=records, model_id=model_id)
    if has_pictures and (pillow := toolchain.package_folder("PIL")):  # its decoders decide what calibration sees
        host = host | {"pillow": toolchain.installed_version(pillow.with_name("pillow"))}
    if settings.trusted_key and not settings.trusted_key.is_file():
        raise Error(f"{settings.trusted_key}: no such file. Mend TINYGRAD_TRUSTED_KEY.")
    # What was fetched before a key was trusted must not be taken on trust afterwards.
    trust = {"trusted key": settings.trusted_key and digests.of(settings.trusted_key)}
    parts = json.loads(json.dumps(shared | host | trust))
    return Recipe(
        parts, shared if profile is None or profile.cross else shared | host, sources, source_bytes, setup, files
    )


def _tools(
    project: Project, profile: Profile, settings: Settings, kind: Kind, role: str | None, *, fresh: bool
) -> _Tools:
    backend = choice.chosen(profile, kind)
    halves = {}
    if backend is choice.BackendName.OPENCL and profile.images and kind is not Kind.WARP:
        halves = {"IMAGE": "1", "FLOAT16": profile.flags.get("FLOAT16", "0")}  # so it rounds as tinygrad's kernels do
    if not backend.needs_tinygrad:
        profile = replace(profile, renderer="", flags={})  # only tinygrad reads those
    libraries = ("numpy",) if kind is Kind.WARP else ("numpy", "onnx", "onnxruntime")
    shared: dict[str, Any] = {"optimize": profile.optimize, "compile only": profile.compile_only}
    host: dict[str, Any] = {
        "python": sys.implementation.cache_tag,
        "libraries": [toolchain.package_version(name) for name in libraries],
    }
    host["compiler"], label = _compiler(project, profile, settings)
    if not profile.cross:
        host["machine"] = machine.identity(profile)
    if not profile.winograd:
        shared["winograd"] = False
    if profile.multiprocessors:
        shared["multiprocessors"] = profile.multiprocessors
    if profile.workgroup:
        shared["workgroup"] = profile.workgroup
    if halves:
        shared["flags"] = halves
    tools = Toolset(
        profile=profile,
        backend=backend,
        flags=halves,
        clang=toolchain.find_clang(settings.clang),
        compiler=label,
        kernel_cache=settings.cache,
        own_kernel_salt=sha256_json([host["compiler"], cpu.identity(), project.compiling_code]),
        tuning={},
        ptxas=toolchain.find_ptxas(profile),
    )
    if kind is Kind.LIBRARY:
        host["linker"] = toolchain.package_version("ziglang")
    if not backend.needs_tinygrad:
        return _Tools(tools, shared | {"target": [profile.device, profile.arch, profile.platform]}, host, {})
    setup, files = _with_tinygrad(project, kind, tools, settings, host, fresh=fresh)
    shared |= {"flags": setup.flags, "tinygrad": setup.tinygrad.digest}
    writer = fingerprint.openpilot_helpers_of(setup.tinygrad_folder)
    if writer.is_file() and _is_in_an_arena(role):
        setup, shared["tinygrad's writer"] = replace(setup, container_writer=writer), project.digests.of(writer)
    return _Tools(setup, shared, host, files)


def _is_in_an_arena(role: str | None) -> bool:
    from ..openpilot import containers, roles

    return (found := roles.named(role)) is not None and found.container is containers.Container.ARENA


def _tuning_records(request: Request, profile: Profile, settings: Settings) -> dict[str, Any]:
    """A library takes those of the pickle beside it."""
    name, wanted = request.name, tuning.target_key(profile.device, profile.arch)
    if request.kind is Kind.LIBRARY:
        from ..library import names

        name = str(PurePath(name).with_name(f"{names.stem_of(name)}_tinygrad.pkl"))
    records = tuning.read(settings.tuning).get(name, {})
    return {key: own for key, own in records.items() if key == wanted or (not profile.cross and key.startswith(wanted))}


def _with_tinygrad(
    project: Project, kind: Kind, tools: Toolset, settings: Settings, host: dict[str, Any], *, fresh: bool
) -> tuple[Setup, dict[str, str]]:
    """With the hashes of its files."""
    package, profile = toolchain.find_tinygrad(settings.root, project.top), tools.profile
    scope = fingerprint.EVERYTHING if profile.hash_all_of_tinygrad or project.hashes_all.exists() else profile.device
    files = (
        fingerprint.file_hashes(package, scope, project.digests.of) if fresh else project.tinygrad_files(package, scope)
    )
    tinygrad = fingerprint.of(package, scope, files)
    flags = profiles.spell(profile, legacy=fingerprint.has_legacy_flags(package), for_model=kind is not Kind.WARP)
    # A cross-build's twins are compiled for this machine.
    salt = sha256_json([tinygrad.digest, flags, host, cpu.identity(), project.own_code])
    common = vars(replace(tools, flags=flags))
    return Setup(**common, tinygrad_folder=package, tinygrad=tinygrad, kernel_salt=salt), files


def _compiler(project: Project, profile: Profile, settings: Settings) -> tuple[list[Any], str]:
    """The compilers' identity, and their names for people."""
    titles, hashes = [], []
    if profile.needs_clang and (clang := toolchain.find_clang(settings.clang)):
        if settings.clang:
            titles.append(toolchain.output_of(*clang, "--version").partition("\n")[0])
            hashes += [project.digests.of(Path(clang[0])), clang[1:]]
        else:
            titles.append(f"clang of ziglang {toolchain.package_version('ziglang')}")
    if profile.renderer == "LLVM" and (llvm := toolchain.find_llvm()):
        titles.append(llvm.name)
        hashes.append(toolchain.identity_of(llvm))
    if profile.renderer == "IR3":
        titles.append(f"tinymesa {toolchain.package_version('tinymesa')}")
    if ptxas := toolchain.find_ptxas(profile):
        titles.append(f"ptxas {toolchain.ptxas_version(ptxas)}")
    if profile.device != Device.CPU and profile.renderer not in ("LLVM", "IR3"):
        titles.append(f"the {profile.device} driver's compiler")
    return [titles, hashes], ", ".join(titles)


def difference(old: dict[str, Any], new: dict[str, Any], old_files: dict[str, str], new_files: dict[str, str]) -> str:
    changed = [key for key in {**new, **old} if old.get(key) != new.get(key)]
    reasons = []
    for key in changed:
        before, after = old.get(key), new.get(key)
        if key in ("flags", "arguments") and isinstance(before, dict) and isinstance(after, dict):
            for name in (name for name in {**after, **before} if before.get(name) != after.get(name)):
                values = f"{before.get(name, 'unset')} -> {after.get(name, 'unset')}"
                reasons.append(
                    f"flag {name} {values}"
                    if key == "flags"
                    else f"{name} {values}"
                    if len(values) < 60
                    else f"{name} changed"
                )
        elif key == "tinygrad" and (files := sorted({name for name, _ in old_files.items() ^ new_files.items()})):
            reasons.append(f"tinygrad: {files[0]}" + f" and {len(files) - 1} more" * (len(files) > 1))
        elif key != "weights" or "graph" not in changed:
            reasons.append(f"{key} changed")
    return ", ".join(reasons)
