"""The files that the daemons of each time open, and how that time's build picked its devices."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..formats.artifact import Device
from ..formats.frames import Frame, planes_only
from ..formats.warp import Form, Warp
from ..host import machine, toolchain
from ..profiles import Profile
from . import queues, roles
from .roles import DRIVING_SIZE, MONITORING_SIZE, Role

CAMERAS = ((1928, 1208), (1344, 760))
DEVICES_FILE = "tg_input_devices.json"
RUN_KEY, POLICY_KEY, METADATA_KEY = "run", "run_policy", "metadata"
_BLACK = 16


@dataclass(frozen=True)
class WarpFile:
    name: str
    warp: Warp
    role: Role | None = None
    is_big: bool = False  # it runs on the USB GPU


@dataclass(frozen=True)
class ModelFile:
    stem: str  # of its pickle and its metadata
    source: str  # the stem of its ONNX file
    role: Role
    chunk_styles: tuple[str, ...] = ()  # the usual one first. With none it is whole
    has_metadata_file: bool = False
    warps: tuple[WarpFile, ...] = ()  # that share its file. They never run on the USB GPU
    is_big: bool = False
    may_lack_source: bool = False  # it is then shipped compiled

    def big(self) -> "ModelFile":
        return replace(self, stem=f"big_{self.stem}", source=f"big_{self.source}", is_big=True)


Files = Iterator[ModelFile | WarpFile]


def camera_name(frame: Frame) -> str:
    return f"{frame.width}x{frame.height}"


def camera_key(name: str) -> tuple[int, ...]:
    return tuple(map(int, name.split("x")))


def _monitoring_warp(frame: Frame, border: int | None, form: Form | None = None, role: Role | None = None) -> WarpFile:
    return WarpFile(
        f"dm_warp_{camera_name(frame)}_tinygrad.pkl", Warp(frame, *MONITORING_SIZE, border, None, form), role
    )


def _february(frames: Sequence[Frame]) -> Files:
    def model(name: str, role: Role) -> ModelFile:
        return ModelFile(name, name, role, ("parts", "chunkmanifest"), has_metadata_file=True)

    driving = model("driving_vision", roles.FEBRUARY_VISION), model("driving_policy", roles.FEBRUARY_POLICY)
    yield from (*driving, *(small.big() for small in driving), model("dmonitoring_model", roles.FEBRUARY_MONITORING))
    for frame in frames:
        queued = Warp(frame, *DRIVING_SIZE, frame_skip=queues.FRAME_SKIP)
        yield from (WarpFile(f"warp_{camera_name(frame)}_tinygrad.pkl", queued), _monitoring_warp(frame, None))


def _july(frames: Sequence[Frame]) -> Files:
    warps = tuple(
        WarpFile(f"driving_warp_{camera_name(frame)}.pkl", Warp(frame, *DRIVING_SIZE, form=Form.PAIR), roles.JULY_WARP)
        for frame in frames
    )
    driving = ModelFile("driving", "driving_supercombo", roles.JULY_DRIVING, ("chunkmanifest",), warps=warps)
    name = "dmonitoring_model"
    yield from (driving, driving.big(), ModelFile(name, name, roles.JULY_MONITORING, ("chunkmanifest",), True))
    yield from (_monitoring_warp(frame, _BLACK) for frame in frames)


def _september(frames: Sequence[Frame]) -> Files:
    driving = ModelFile("driving", "driving_supercombo", roles.SEPTEMBER_DRIVING)
    yield from (driving, replace(driving.big(), may_lack_source=True))
    yield ModelFile("dmonitoring_model", "dmonitoring_model", roles.SEPTEMBER_MONITORING)
    for frame in frames:
        name = f"driving_warp_{camera_name(frame)}_tinygrad.pkl"
        small = WarpFile(name, Warp(planes_only(frame), *DRIVING_SIZE, form=Form.STACKED), roles.SEPTEMBER_WARP)
        yield from (small, replace(small, name=f"big_{name}", is_big=True))
        yield _monitoring_warp(frame, _BLACK, Form.LUMA, roles.SEPTEMBER_WARP)


def input_devices(small: str, big: str) -> dict[str, dict[str, dict[str, str]]]:
    """The content of July's DEVICES_FILE."""
    return {
        "openpilot.selfdrive.modeld.modeld": {
            "default": {"WARP_DEV": small, "QUEUE_DEV": small},
            "usbgpu": {"WARP_DEV": small, "QUEUE_DEV": big},
        },
        "openpilot.selfdrive.modeld.dmonitoringmodeld": {"default": {"DEV": small}},
    }


@dataclass(frozen=True)
class Contract:
    files: Callable[[Sequence[Frame]], Files]
    lock: str  # from the models' folder. An SCons side effect of every job on the USB GPU
    usb_ids: tuple[str, ...] = toolchain.USB_GPU_IDS
    usb_product: re.Pattern[str] | None = None
    usb_switch: str | None = None  # an environment variable, without which the USB GPU is left alone
    skips_without_link: bool = False
    big_into_small: str | None = None  # an environment variable that builds the small files from the big models
    lists_devices: bool = False
    prefers_cuda: bool = False
    on_a_mac: str = "cpu"
    flags: Mapping[str | None, Mapping[str, str]] = field(default_factory=dict)  # by device. None is every device

    def own_profile(self) -> str | None:
        """None is the usual one for this machine."""
        if self.prefers_cuda and machine.has_nvidia_gpu():
            return "cuda"
        return self.on_a_mac if machine.architecture() == "Darwin" else None

    def with_flags(self, profile: Profile) -> Profile:
        return replace(
            profile, flags={**self.flags.get(None, {}), **self.flags.get(profile.device, {}), **profile.flags}
        )


CONTRACTS = {
    "2026-02": Contract(_february, "../lock", usb_switch="USBGPU"),
    "2026-07": Contract(
        _july, ".usb_gpu.lock", ("add1:0001",), big_into_small="BIG_INTO_SMALL", lists_devices=True, prefers_cuda=True
    ),
    "2026-09": Contract(
        _september,
        ".chestnut.lock",
        usb_product=re.compile(r"custom \w+-CLEAN"),  # the word is the firmware's version
        skips_without_link=True,
        on_a_mac="metal",
        flags={
            None: {"OPENPILOT_HACKS": "1"},
            "METAL": {"JIT": "2"},
            Device.AMD: {"FRAME_DEV": "CPU", "TC_OPT": "2", "TC_MIN_GLOBALS": "32"},
        },
    ),
}
