"""Records a function of Tensors as a TinyJit that is called the way openpilot calls one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...formats.manifest import Interface, TensorSpec
from ...openpilot.roles import Call
from ...program.call_form import CallForm
from ...runtime.tensor_bridge import bridge
from .documented import Context, Tensor, TinyJit, dtype_for, known_flags, own_copy

Function = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Traced:
    jit: Any
    arguments: dict[str, Any]  # the Tensors that it was traced with, in its own order

    def launches(self) -> list[Any]:
        from ...adapter import launches

        return launches.of(self.jit, list(self.arguments.values()))


def arguments_for(specs: Iterable[TensorSpec], *, by_keyword: bool) -> dict[str, Any]:
    from ...adapter import tensors

    ordered = sorted(specs, key=lambda spec: spec.name) if by_keyword else specs
    return {spec.name: tensors.from_numpy(np.zeros(spec.shape, spec.dtype), spec.device) for spec in ordered}


def returned(results: dict[str, Any], *, by_keyword: bool) -> Any:
    """Several results come back as a dict from a JIT that is called by keyword, and else as a tuple."""
    if len(results) == 1:
        return next(iter(results.values()))
    return results if by_keyword else tuple(results.values())


def trace_quickly(
    function: Function, interface: Interface, device: str, flags: Mapping[str, int], *, by_keyword: bool
) -> Traced:
    """With tinygrad's internals, this takes one call, and runs no kernel. The JIT returns all its results."""
    from ...adapter import capture
    from ...adapter.remembering import simplifications

    arguments = arguments_for(interface.without_empty().inputs, by_keyword=by_keyword)

    def positional(*values: Any) -> Any:
        results = function({name: value.to(device) for name, value in zip(arguments, values)})
        # An output must own its memory: it could be a view of an input, which the next call replaces.
        return returned({name: own_copy(value, device) for name, value in results.items()}, by_keyword=by_keyword)

    with simplifications():
        jit = capture.capture(positional, list(arguments.values()), list(arguments) if by_keyword else None, flags)
    return Traced(jit, arguments)


def trace_plainly(function: Function, form: CallForm, device: str, flags: dict[str, int]) -> Traced:
    """This is openpilot's own way, and needs no internals. The JIT is called in its final form."""
    # A JIT may take memory that it neither returns nor was given for scratch, unless that was there before.
    results = {
        name: bridge().from_numpy(np.zeros(shape, dtype.replace("float16", "float32")), device)
        for name, (shape, dtype, _) in form["outputs"].items()
        if name not in form["shown"]
    }

    def taken(name: str, tensor: Any) -> Any:
        # The caller may hand a result back as the state, and an old tinygrad would write to that while it reads it.
        if name in form["state"] and form["call"] == Call.RETURNS:
            return own_copy(tensor, device).realize()
        return (
            tensor.to(device).cast(dtype_for("float32")) if form["inputs"][name][1] == "float16" else tensor.to(device)
        )

    def run(*positional: Any, **named: Any) -> Any:
        targets = named.pop("output_buffers") if form["call"] == Call.FILLS else {}
        given = named | dict(zip(form["inputs"], positional))
        for name, value in function({name: taken(name, tensor) for name, tensor in given.items()}).items():
            results[name] = own_copy(value, device) if name in form["shown"] else results[name].assign(value.to(device))
        # All the results are computed before any is delivered, as a target may be the memory of an input.
        Tensor.realize(*results.values())
        if form["call"] == Call.UPDATES:
            targets = {output: given[name] for name, output in form["state"].items()}
        if targets:
            Tensor.realize(*(target.assign(results[name].cast(target.dtype)) for name, target in targets.items()))
        shown = {name: results[name] for name in form["shown"]}
        return (
            returned(shown, by_keyword=form["by_keyword"])
            if form["call"] == Call.RETURNS
            else (*shown.values(),) or None
        )

    jit = TinyJit(run, prune=True)
    with Context(**known_flags(flags)):
        for _ in range(2):  # a JIT records its second call
            # Under a matrix of zeros a warp casts a NaN to an integer, which tinygrad's interpreter refuses.
            inputs = {name: bridge().from_numpy(np.ones(*own[:2]), own[2]) for name, own in form["inputs"].items()}
            buffers = {"output_buffers": bridge().zeros(form["outputs"])} if form["call"] == Call.FILLS else {}
            jit(**inputs, **buffers) if form["by_keyword"] else jit(*inputs.values())
    jit.extras = {"call_form": form, "results": [results[name] for name in form["outputs"]]}
    return Traced(jit, inputs)
