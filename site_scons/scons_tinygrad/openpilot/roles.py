"""The parts that artifacts play for openpilot's daemons: what a model is fed, how it is called, and what holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import Interface, Manifest
from ..formats.onnx_cut import Cut
from ..formats.words import Word
from . import queues
from .containers import Container

DRIVING_SIZE, MONITORING_SIZE = (512, 256), (1440, 960)
_PLANE = DRIVING_SIZE[1] // 2, DRIVING_SIZE[0] // 2
_TYPE_NAMES = {1: "float32", 2: "uint8", 10: "float16"}
_OLDEST_OPSET, _FEBRUARY_FEATURES = 11, 512


class Call(Word):
    RETURNS = "returns"  # its first output
    UPDATES = "updates"  # its queues in place, and returns a tuple of its first output
    FILLS = "fills"  # the caller's `output_buffers`, where `next_S` may be the memory of `S`


@dataclass(frozen=True)
class Fed:
    """An input as the daemon gives it. It gives float32 for halves."""

    shape: tuple[int | None, ...]  # None is the model's to choose
    types: tuple[str, ...] = ("float32", "float16")

    def admits(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self.shape, shape)
        return len(shape) == len(self.shape) and all(size > 0 and wanted in (None, size) for wanted, size in pairs)


@dataclass(frozen=True)
class Role:
    name: str  # a manifest has it
    inputs: Mapping[str, Fed] = field(default_factory=dict)  # a warp has none
    on_host: tuple[str, ...] = ()
    call: Call = Call.RETURNS
    container: Container = Container.PICKLE
    is_described: bool = False  # its JIT is the `run` of a dict
    reads_by_name: bool = False  # the daemon looks the shape of `outputs` up
    feeds_back: bool = False  # the daemon queues the slice `hidden_state`

    @property
    def contract(self) -> str:
        return self.name.partition("/")[0]

    def _misfit(self, cause: str) -> Error:
        return Error(f"it does not fit contract {self.contract}: {cause}. Use the model or the contract of that time.")

    def fit(self, graph: Any) -> None:
        """Checks a parsed model, and makes of it what the daemon calls."""
        shapes = self._checked_inputs(graph)
        if self.call is not Call.FILLS:
            del graph.output[1:]
        if (self.call is Call.FILLS or self.reads_by_name) and "outputs" not in [value.name for value in graph.output]:
            raise self._misfit(f"it has no {'first ' * self.reads_by_name}output 'outputs'")
        if self.call is Call.UPDATES:
            if shapes["img"][1] % queues.PLANES or shapes["big_img"] != shapes["img"]:
                raise self._misfit("inputs 'img' and 'big_img' are not the same number of frames of six planes")
            queues.put_in_front(graph, shapes)

    def _checked_inputs(self, graph: Any) -> dict[str, tuple[int, ...]]:
        stored, outputs = ({value.name for value in values} for values in (graph.initializer, graph.output))
        found = {value.name: value.type.tensor_type for value in graph.input if value.name not in stored}
        for name in (name for name in self.inputs if name not in found):
            raise self._misfit(f"it has no input {name!r}, but {', '.join(found) or 'none'}")
        for name in (name for name in found if name not in self.inputs):
            if self.call is not Call.FILLS or f"next_{name}" not in outputs:
                raise self._misfit(f"the daemon does not give its input {name!r}, but {', '.join(self.inputs)}")
        shapes = {}
        for name, fed in self.inputs.items():
            sizes = (max(dim.dim_value, 0) for dim in found[name].shape.dim)
            shapes[name] = shape = tuple(size or int(axis == 0) for axis, size in enumerate(sizes))
            kind = _TYPE_NAMES.get(found[name].elem_type, f"of ONNX's type {found[name].elem_type}")
            if kind not in fed.types or not fed.admits(shape):
                wanted = f"{fed.types[0]} {_spelled(fed.shape, 'any')}"
                raise self._misfit(f"input {name!r} is {kind} {_spelled(shape, '?')}, and the daemon gives {wanted}")
        return shapes

    def check_opset(self, opset: int) -> None:
        if self.call is Call.UPDATES and opset < _OLDEST_OPSET:
            raise Error(f"its opset is {opset}, and its queues need {_OLDEST_OPSET}. Export it with a later one.")

    def placed(self, interface: Interface, slices: Mapping[str, slice], device: str) -> Interface:
        """Checks what only an imported model shows, and puts its inputs where the daemon has them."""
        first = interface.outputs[0]
        if interface.checks or any(spec.lengths for spec in interface.outputs):
            raise self._misfit("one of its sizes depends on the data, which the daemon would not see")
        if interface != interface.without_empty():
            raise self._misfit("one of its inputs or outputs is empty")
        if not slices:
            raise self._misfit("it has no output_slices property")
        if self.feeds_back:
            if "hidden_state" not in slices:
                raise self._misfit("its output_slices have no 'hidden_state'")
            width = len(range(first.size)[slices["hidden_state"]])
            rows = next((spec.shape[-1] for spec in interface.inputs if spec.name == "feat_q"), _FEBRUARY_FEATURES)
            if rows != width:
                raise self._misfit(f"input 'features_buffer' has rows of {rows}, and 'hidden_state' {width}")
        inputs = (
            replace(spec, device=Device.NPY if spec.name in self.on_host else device) for spec in interface.inputs
        )
        return replace(interface, inputs=tuple(inputs))


def _spelled(shape: tuple[int | None, ...], unknown: str) -> str:
    return f"({', '.join(str(size or unknown) for size in shape)})"


def _pixels(*shape: int | None) -> Fed:
    return Fed(shape, ("uint8",))


_HISTORY = {
    "desire_pulse": Fed((1, None, 8)),
    "traffic_convention": Fed((1, 2)),
    "features_buffer": Fed((1, None, None)),
}
_MONITORING = {"input_img": _pixels(1, MONITORING_SIZE[0] * MONITORING_SIZE[1]), "calib": Fed((1, 3))}

FEBRUARY_VISION = Role(
    "2026-02/vision", dict.fromkeys(("img", "big_img"), _pixels(1, 12, *_PLANE)), reads_by_name=True, feeds_back=True
)
FEBRUARY_POLICY = Role(
    "2026-02/policy",
    _HISTORY | {"features_buffer": Fed((1, None, _FEBRUARY_FEATURES))},
    tuple(_HISTORY),
    reads_by_name=True,
)
FEBRUARY_MONITORING = Role("2026-02/monitoring", _MONITORING, ("calib",))
JULY_DRIVING = Role(
    "2026-07/driving",
    {**dict.fromkeys(("img", "big_img"), _pixels(1, None, *_PLANE)), **_HISTORY, "action_t": Fed((1, 2))},
    (queues.PACKED,),
    Call.UPDATES,
    Container.OUT_OF_BAND,
    feeds_back=True,
)
JULY_WARP = Role("2026-07/warp", container=Container.OUT_OF_BAND)
JULY_MONITORING = replace(FEBRUARY_MONITORING, name="2026-07/monitoring")
SEPTEMBER_DRIVING = Role(
    "2026-09/driving",
    {
        "new_img": _pixels(2, 6, *_PLANE),
        "desire": Fed((8,)),
        "traffic_convention": Fed((1, 2)),
        "action_t": Fed((1, 2)),
    },
    call=Call.FILLS,
    container=Container.ARENA,
    is_described=True,
)
SEPTEMBER_MONITORING = replace(SEPTEMBER_DRIVING, name="2026-09/monitoring", inputs=_MONITORING)
SEPTEMBER_WARP = Role("2026-09/warp", is_described=True)
_ROLES = {role.name: role for role in tuple(globals().values()) if isinstance(role, Role)}


def named(name: str | None) -> Role | None:
    if name is not None and name not in _ROLES:
        raise Error(f"it is for openpilot's {name!r}, which this scons-tinygrad does not know. Upgrade it.")
    return None if name is None else _ROLES[name]


@dataclass(frozen=True)
class _Fitting(Cut):
    role: Role = Role("")

    def apply(self, graph: Any) -> set[str]:
        self.role.fit(graph)
        return super().apply(graph)


def fitted(cut: Cut, role: Role | None) -> Cut:
    return _Fitting(**vars(cut), role=role) if role else cut


def cut_of(manifest: Manifest) -> Cut:
    return fitted(manifest.cut, named(manifest.role))
