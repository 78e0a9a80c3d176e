"""Some of a verification's cases, as the C that runtime/c/self_test.c reads."""

import math
from collections.abc import Sequence

import numpy as np

from ..formats import sizes as sizing
from ..formats.manifest import Interface, TensorSpec
from ..formats.ports import ports_among
from ..library.names import string_literal
from ..verify import vectors
from ..verify.cases import Case
from ..verify.compare import Bound
from ..verify.samples import Kind, warped_images
from .library import array, record

_MOST_VECTORS, _NUMBERS, _FEWEST_OF_AN_OUTPUT = 2, 512, 16


def cases_among(cases: Sequence[Case]) -> list[Case]:
    return [case for case in cases if case.sample and case.sample.kind is Kind.UNIT][:_MOST_VECTORS]


def source_of(cases: Sequence[Sequence[Case]], interfaces: Sequence[Interface]) -> str:
    """Both are by variant."""
    ports, text, records = ports_among(interfaces), "", []
    chosen = ((variant, case) for variant, own in enumerate(cases) for case in cases_among(own))
    for number, (variant, case) in enumerate(chosen):
        interface, (inputs, outputs, _) = interfaces[variant], ports[variant]
        specs = {spec.name: spec for spec in interface.outputs}
        most, expectations = max(_NUMBERS // max(len(case.expected), 1), _FEWEST_OF_AN_OUTPUT), []
        for name, (whole, *_) in case.expected.items():
            bound, numbers = vectors.thinned(whole, most), f"expected_{number}_{outputs[name]}"
            text += array(f"double {numbers}[][2]", _values_and_limits(bound))
            # So few may hold one more than their share, in an artifact that passes on all.
            may_differ = math.ceil(bound.spare_share * bound.values.size) + bool(bound.spare_share and bound.stride > 1)
            shape = _shape(specs[name], case.shapes.get(name, ()))
            expectations.append(record(outputs[name], bound.stride, bound.values.size, may_differ, numbers, shape))
        text += array(f"Expectation expectations_{number}[]", [*expectations, "{0}"])
        sources = (_source(inputs[spec.name], spec, case, interface) for spec in interface.inputs if spec.size)
        text += array(f"Source sources_{number}[]", sources)
        records.append(record(f"sources_{number}", f"expectations_{number}", len(inputs), len(expectations), variant))
    return text + array("Vector vectors[]", [*records, "{0}"])


def _values_and_limits(bound: Bound) -> list[str]:
    def literal(number: float) -> str:
        if math.isfinite(number):
            return number.hex()
        return '__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()"

    # The build subtracts in float32, where a difference may round down to its limit.
    limits = np.broadcast_to(bound.limits, bound.values.shape).astype(np.float64) * (1 + 2.0**-20)
    return [record(*map(literal, pair)) for pair in zip(bound.values.astype(np.float64).tolist(), limits.tolist())]


def _source(port: int, spec: TensorSpec, case: Case, interface: Interface) -> str:
    assert case.sample is not None
    is_odd, text = case.sample.seed % 2, f"{case.sample.seed}:{spec.name}".encode()
    sizes = sizing.as_inputs(interface, dict(case.sample.sizes))
    given = np.array(sizes[spec.name], np.int64) if spec.name in sizes else case.inputs[spec.name]
    if spec.name in {*warped_images(interface.inputs), *sizes}:
        filling, text = "GIVEN", given.tobytes()
    elif spec.varying and (given == 1).all():
        filling = "ONES"
    elif np.dtype(spec.dtype).kind == "f":
        filling = "SIGNED_FLOATS" if is_odd else "POSITIVE_FLOATS"
    elif spec.index_limit is not None:
        filling = "INDICES"
    else:
        filling = "BYTES" if spec.dtype in ("uint8", "int8") else "BITS" if is_odd else "ONES"
    return record(port, filling, string_literal(text), len(text), _shape(spec, given.shape))


def _shape(spec: TensorSpec, true_shape: Sequence[int]) -> str:
    return f"(const int64_t[]){record(*true_shape)}" if spec.varying else "0"
