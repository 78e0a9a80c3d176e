"""How the callers of a bare pickle call it. It is plain data, so that a pickle can hold it."""

from collections.abc import Collection
from typing import TypedDict

from ..formats.manifest import Interface, TensorSpec
from ..openpilot import queues
from ..openpilot.roles import Call, Role

Described = tuple[tuple[int, ...], str, str]  # a Tensor's shape, type and device


class CallForm(TypedDict):
    """A float16 here is the caller's form of what the kernels read and write as float32."""

    call: str  # a Call
    by_keyword: bool
    inputs: dict[str, Described]
    outputs: dict[str, Described]
    state: dict[str, str]
    shown: list[str]  # the outputs that a call returns


def call_form(
    interface: Interface,
    *,
    by_keyword: bool,
    role: Role | None = None,
    halves: Collection[str] = (),
    warp_device: str | None = None,
) -> CallForm:
    """`halves` are the inputs and outputs that the model declares so. July's frames come from the `warp_device`."""
    call, own = role.call if role else Call.RETURNS, interface.without_empty()

    def described(spec: TensorSpec) -> Described:
        keeps_halves = role is not None and call is Call.FILLS and spec.name in halves and spec.name not in role.inputs
        device = warp_device if warp_device and spec.name == queues.WARPED else spec.device
        return spec.shape, "float16" if keeps_halves else spec.dtype, str(device)

    inputs, outputs = ({spec.name: described(spec) for spec in side} for side in (own.inputs, own.outputs))
    names = list(outputs)
    shown = {Call.RETURNS: names[:-1] if own.checks_only_indices else names, Call.UPDATES: names[:1], Call.FILLS: []}
    return CallForm(
        call=str(call), by_keyword=by_keyword, inputs=inputs, outputs=outputs, state=dict(own.state), shown=shown[call]
    )
