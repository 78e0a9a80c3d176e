"""tinygrad's implementations of the ONNX operators."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad.nn import onnx


def find(op: str, domain: str, version: int) -> Any:
    found = onnx.onnx_ops.get(op)
    domain = domain or "ai.onnx"
    if "training" in domain:
        return None  # they write to their inputs
    if not isinstance(found, dict):
        return found if domain in [known.value for known in onnx.Domain] else None
    eligible = {
        key.version: function
        for key, function in found.items()
        if key.domain.value == domain and key.version <= version
    }
    return eligible[max(eligible)] if eligible else None


def constant_inputs(op: str) -> tuple[int, ...]:
    """The inputs that tinygrad reads once, while tracing."""
    return onnx.required_input_python_consts.get(op, ())


def gathers_by_list() -> bool:
    """Later tinygrads slice for indices that are Python numbers."""
    return "list" in str(onnx.onnx_ops["Gather"].__annotations__["indices"])


def apply(op: str, domain: str, version: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> tuple[Any, ...]:
    if (function := find(op, domain, version)) is None:
        raise NotImplementedError("it lacks this operator")
    results = function(*inputs, **attributes)
    return tuple(results) if isinstance(results, tuple | list) else (results,)
