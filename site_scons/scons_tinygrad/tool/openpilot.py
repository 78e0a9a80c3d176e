"""`OpenpilotModels`: declares every file of one of openpilot's contracts."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import Error, choices
from ..formats import onnx_file
from ..formats.artifact import Device, Kind
from ..formats.frames import Frame, frame_of
from ..host import toolchain
from ..openpilot import contracts
from ..openpilot.contracts import CONTRACTS, Contract, ModelFile, WarpFile
from ..profiles import Profile
from ..request import Request
from . import action, arguments, declaring, settings
from . import project as projects
from .compile_task import CompileTask
from .openpilot_tasks import JoinTask
from .split_task import SplitTask
from .text_task import TextTask

MAX_CAMERAS = 16
_OPTIONS = ("tolerance", "inputs", "known_good", "known_good_tolerance", "budget", "precision")


def models(
    env: Any,
    folder: Any,
    *,
    cameras: Any = contracts.CAMERAS,
    contract: Any = "2026-09",
    profile: Any = None,
    big_profile: Any = None,
    chunk_bytes: Any = None,
    chunk_style: Any = None,
    options: Any = None,
) -> list[Any]:
    if contract not in list(CONTRACTS):
        raise Error(f"unknown contract {contract!r}. {choices(contract, CONTRACTS)}")
    terms = CONTRACTS[contract]
    projects.of(env).hide_from_git()
    files = list(terms.files(_frames(cameras)))
    chunked = [file for file in files if isinstance(file, ModelFile) and file.chunk_styles]
    if chunk_style is not None and not any(chunk_style in file.chunk_styles for file in chunked):
        styles = chunked[0].chunk_styles if chunked else ()
        raise Error(f"contract {contract} has no chunk_style {chunk_style!r}. {choices(chunk_style, styles)}")
    named = profile or settings.value_of(env, "TINYGRAD_PROFILE") or terms.own_profile()
    small = terms.with_flags(declaring.profile_of(env, named))
    big = _big_profile(env, terms, small, big_profile)
    declarer = _Declarer(env, arguments.folder_node(env, folder), terms, small, big, _options(options, files))
    chunking = arguments.chunk_bytes(env, chunk_bytes), chunk_style
    nodes = []
    for file in (file for file in files if big or not file.is_big):
        nodes += declarer.model(file, *chunking) if isinstance(file, ModelFile) else declarer.warp(file).targets
    return nodes + declarer.devices() if terms.lists_devices and not small.compile_only else nodes


def _frames(cameras: Any) -> list[Frame]:
    if not isinstance(cameras, tuple | list) or not 0 < len(cameras) <= MAX_CAMERAS:
        raise Error(f"cameras is {cameras!r}. Give a list of up to {MAX_CAMERAS} such as [(1928, 1208)].")
    if not all(isinstance(camera, tuple | list) for camera in cameras):
        raise Error(f"cameras is {cameras!r}. Give a list of (width, height), such as [(1928, 1208)].")
    return list(dict.fromkeys(map(frame_of, cameras)))


def _options(value: Any, files: list[ModelFile | WarpFile]) -> Mapping[str, Mapping[str, Any]]:
    example = "{'dmonitoring_model': {'inputs': 'real.npz'}}"
    given = arguments.mapping("options", {} if value is None else value, example)
    sources = [file.source for file in files if isinstance(file, ModelFile)]
    for name, own in given.items():
        if name not in sources:
            raise Error(f"options names {name!r}, which is not a model of this contract. {choices(name, sources)}")
        for key in arguments.mapping(f"the options of {name!r}", own, example).keys() - set(_OPTIONS):
            raise Error(f"unknown option {key!r} for {name!r}. {choices(key, _OPTIONS)}")
    return given


def _big_profile(env: Any, terms: Contract, small: Profile, named: Any) -> Profile | None:
    if named is None:
        if small.cross or (terms.usb_switch and terms.usb_switch not in os.environ):
            return None
        if not toolchain.has_usb_gpu(terms.usb_ids, terms.usb_product):
            if terms.usb_switch:
                projects.of(env).say_once("no USB GPU is plugged in, so its models are skipped.")
            return None
    big = terms.with_flags(declaring.profile_of(env, named or "usbgpu"))
    if (small.cross and not big.cross) or small.compile_only != big.compile_only:
        raise Error(f"big_profile {big.name} cannot go with profile {small.name}. Give one of the same kind.")
    return big


class _Declarer:
    def __init__(
        self,
        env: Any,
        folder: Any,
        terms: Contract,
        small: Profile,
        big: Profile | None,
        options: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self._env, self._folder, self._terms, self._options = env, folder, terms, options
        self._small, self._big = small, big or small
        self._big_device = big.device if big else Device.AMD
        self._joined_warps: dict[str, CompileTask] = {}

    def _file(self, name: str) -> Any:
        return self._folder.File(f"./{name}")

    def _compile(
        self, request: Request, profile: Profile, final: Any, sources: list[Any], *, is_big: bool, is_split: bool
    ) -> CompileTask:
        task = declaring.declare(self._env, request, profile, Path(final.abspath), sources, is_split=is_split)
        if is_big and not profile.cross:
            task.skips_without_link = self._terms.skips_without_link
            self._env.SideEffect(self._file(self._terms.lock), task.targets[0])
        return task

    def warp(self, file: WarpFile, *, is_joined: bool = False) -> CompileTask:
        final, profile = self._file(file.name), self._big if file.is_big else self._small
        role = file.role.name if file.role else None
        request = Request(Kind.WARP, declaring.name_of(self._env, final), warp=file.warp, role=role)
        return self._compile(request, profile, final, [], is_big=file.is_big, is_split=is_joined)

    def model(self, file: ModelFile, chunk_bytes: int, chunk_style: str | None) -> list[Any]:
        env, profile = self._env, self._big if file.is_big else self._small
        stem = file.big().source if self._takes_the_big_one(file) else file.source
        final, node, onnx = declaring.target_and_source(
            env, self._file(f"{file.stem}_tinygrad.pkl"), self._file(f"{stem}.onnx"), ""
        )
        if file.may_lack_source and not (node.has_builder() or onnx_file.exists(onnx)):
            return []
        request = declaring.model_request(env, Kind.MODEL, final, onnx, **self._options.get(stem, {}))
        request = replace(request, role=file.role.name)
        if file.warps and profile.device != self._small.device:
            request, profile = (
                replace(request, warp_device=self._small.device),
                replace(profile, hash_all_of_tinygrad=True),
            )
        whole = self._compile(request, profile, final, [node], is_big=file.is_big, is_split=bool(file.chunk_styles))
        warps = {contracts.camera_name(item.warp.frame): self._joined_warp(item) for item in file.warps}
        beside = self._metadata(file, node, onnx).targets if file.has_metadata_file else []
        if profile.compile_only or not file.chunk_styles:
            return [*whole.targets, *(node for task in warps.values() for node in task.targets), *beside]
        chunking = chunk_bytes, chunk_style or file.chunk_styles[0]
        task = (
            JoinTask(whole, self._metadata(file, node, onnx), warps, *chunking)
            if warps
            else SplitTask(whole, *chunking)
        )
        return [*declaring.declare_split(task), *beside]

    def _takes_the_big_one(self, file: ModelFile) -> bool:
        switch = self._terms.big_into_small
        return bool(switch and os.environ.get(switch) and file.warps and not file.is_big)

    def _joined_warp(self, file: WarpFile) -> CompileTask:
        """The small and the big model share it."""
        if file.name not in self._joined_warps:
            self._joined_warps[file.name] = self.warp(file, is_joined=True)
        return self._joined_warps[file.name]

    def _metadata(self, file: ModelFile, node: Any, onnx: Path) -> CompileTask:
        final = self._file(f"{file.stem}_metadata.pkl")
        request = declaring.model_request(self._env, Kind.METADATA, final, onnx)
        return declaring.declare(self._env, request, None, Path(final.abspath), [node], is_split=bool(file.warps))

    def devices(self) -> list[Any]:
        final = self._file(contracts.DEVICES_FILE)
        text = json.dumps(contracts.input_devices(self._small.device, self._big_device), indent=1) + "\n"
        name = declaring.name_of(self._env, final)
        task = TextTask(projects.of(self._env), self._env, Path(final.abspath), name, lambda: text)
        return action.declare(task, [task.artifact], [], uses_tinygrad=False)
