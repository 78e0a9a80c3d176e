"""What `add_model_library` runs in every CMake build: SCons decides, and CMake's files change only if they must."""

import argparse
import filecmp
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import profiles
from ..errors import Error, choices
from ..formats.artifact import Device
from ..formats.files import replacing
from ..formats.pinned import stamp_of
from ..host import toolchain
from . import build, build_flags

_KEYWORDS = [name.upper() for name in build_flags.FLAGS if name not in (*build_flags.OF_PICKLES, "install")]
_MACHINES = {"aarch64": "arm64", "arm64": "arm64", "x86_64": "x86_64", "amd64": "x86_64"}
_SYSTEMS = {"Linux": "linux", "Darwin": "macos"}
_CROSS_OF = {Device.CUDA: "cross-cuda", Device.CL: "cross-opencl"}


def run(options: argparse.Namespace) -> dict[str, Any]:
    name, folder = options.name, options.folder
    try:
        model, given = _grouped(options.words)
        keywords = build_flags.keywords_of(given, options.source_folder, str.upper)
        asked = keywords.get("profile") or os.environ.get("TINYGRAD_PROFILE") or "cpu"
        keywords["profile"] = profile_for(asked, options.system, options.processor, options.flags, options.cross)
    except Error as error:
        raise Error(f"add_model_library({name}): {error}") from None
    source = build_flags.path_in(options.source_folder, model) if model else None
    library, header = build.with_scons(build.Order(True, folder / "model" / f"lib{name}.a", source, keywords), folder)
    _copy_if_different(header, folder / "include" / header.name)
    _extract_object(library, folder / f"{name}.o")
    return {}


def show(result: dict[str, Any]) -> None:
    """SCons has said what it did."""


def _grouped(words: Sequence[str]) -> tuple[str | None, dict[str, list[str]]]:
    """Returns the model, and the words after each keyword by the name of the builder's argument."""
    models, given = list[str](), dict[str, list[str]]()
    group, keyword = models, ""
    for word in words:
        if word in _KEYWORDS:
            group, keyword = given.setdefault(word.lower(), []), word
        elif re.fullmatch(r"[A-Z_]+", word) and keyword != "OUTPUTS" and (group or not keyword):
            raise Error(f"unknown keyword {word}. {choices(word, [*_KEYWORDS, 'SHARED', 'DEPENDS'])}")
        else:
            group.append(word)
    for name in (name for name, values in given.items() if not values):
        raise Error(f"{name.upper()} has no value. Give one, or leave it out.")
    if len(models) != ("entries" not in given):
        raise Error("name one ONNX file after the target, or several as ENTRIES NAME=MODEL.")
    return models[0] if models else None, given


def profile_for(asked: str | Mapping[str, Any], system: str, processor: str, flags: str, is_cross: bool) -> Any:
    """Returns the profile that was asked for, fitted to the machine that CMake's compiler links for."""
    if isinstance(asked, Mapping):
        settings, profile = dict(asked), profiles.resolve(build.DERIVED_PROFILE, {build.DERIVED_PROFILE: asked})
    else:
        settings, profile = {"base": asked}, profiles.resolve(asked, {})
    if not (is_cross or profile.cross):
        return asked
    machine, system_name = _MACHINES.get(processor.lower()), _SYSTEMS.get(system)
    if not (machine and system_name):
        raise Error(
            f"the toolchain is for {system} on {processor or 'an unnamed processor'}. Libraries are for Linux and "
            "Darwin on aarch64 and x86_64, so check its CMAKE_SYSTEM_NAME and CMAKE_SYSTEM_PROCESSOR."
        )
    if not profile.cross and profile.device == Device.CPU:
        settings |= {
            "base": "cross-arm64" if machine == "arm64" else "cpu",
            "arch": f"{machine},{_core(machine, flags)}",
        }
    elif not profile.cross and profile.device in _CROSS_OF:
        settings["base"] = ":".join([_CROSS_OF[Device(profile.device)], *settings["base"].split(":")[1:]])
    elif profile.device == Device.CPU and not profile.arch.startswith(machine):
        raise Error(
            f"the profile is for {profile.arch}, and CMake's compiler for {processor}. "
            "Configure with a toolchain file for the robot, or leave PROFILE out."
        )
    return settings | {"platform": f"{machine}-{system_name}"}


def _core(machine: str, flags: str) -> str:
    """Returns the CPU that the compiler's flags name, or else the oldest of its kind."""
    option, oldest = ("mcpu", "generic") if machine == "arm64" else ("march", "x86-64")
    named = re.findall(rf"(?<!\S)-{option}=(?!native)(\S+)", flags)
    # gcc writes a big and a little core as cortex-a76.cortex-a55, and has its own names for the features after a +.
    if not named or "+no" in named[-1]:
        return oldest
    return re.split(r"[.+]", named[-1])[0]


def _copy_if_different(source: Path, copy: Path) -> None:
    """New weights leave the header as it was, and then nothing that includes it is compiled again."""
    if not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
        with source.open("rb") as original, replacing(copy) as file:
            shutil.copyfileobj(original, file)


def _extract_object(library: Path, compiled: Path) -> None:
    """CMake can install and export only a library that it has put together itself."""
    stamp, identity = compiled.with_suffix(".stamp"), str(stamp_of(library))
    if compiled.exists() and stamp.exists() and stamp.read_text() == identity:
        return
    zig = toolchain.package_folder("ziglang")
    with replacing(compiled) as file:
        if zig is None or subprocess.run([zig / "zig", "ar", "p", library], stdout=file).returncode:
            raise Error(f"{library}: zig cannot unpack it. Check the free space, and that ziglang is installed.")
    stamp.write_text(identity)
