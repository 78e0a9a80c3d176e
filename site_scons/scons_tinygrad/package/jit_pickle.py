"""Writes a traced JIT as a pickle, in the form that its callers expect."""

import dataclasses
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backends.tinygrad.tracing import Traced, returned
from ..backends.tools import host_clang
from ..formats.artifact import Device, Extras
from ..formats.manifest import buffer_numbers
from ..job import Job
from ..openpilot import containers
from ..openpilot.containers import Container
from ..openpilot.roles import Call
from ..program.call_form import CallForm
from ..runtime import c
from ..runtime.plain_engine import results_of
from ..runtime.tinygrad_devices import NEEDS_CPU

_RECURSION_LIMIT = 20000


class _WithExtras:
    """A TinyJit leaves out of a pickle the attributes that we give it. Any pickler writes this as one that has them."""

    def __init__(self, jit: Any) -> None:
        self._jit = jit

    def __reduce__(self) -> tuple[Any, ...]:
        extras = getattr(self._jit, "extras", {})
        inner = {"inner": _WithExtras(extras["inner"])} if "inner" in extras else {}
        return *self._jit.__reduce__()[:2], {"extras": extras | inner}


def write(
    job: Job, traced: Mapping[str, tuple[Traced, CallForm]], described: Callable[[Any], Any], container: Container
) -> None:
    """`traced` is by the variants' labels. `described` puts the JIT into whatever the pickle holds."""
    setup, has_internals = job.setup, job.setup.extras is Extras.ALL
    jits = {
        label: _WithExtras(_in_final_form(job, own, form) if has_internals else own.jit)
        for label, (own, form) in traced.items()
    }
    content = described(jits.get("", jits))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    if setup.container_writer:
        _write_as_the_checkout_does(job, content)
        return
    pickler: Any = pickle._Pickler
    if has_internals:
        from ..adapter.pickling import Pickler as pickler

    class Numbering(pickler):
        """It numbers its memo's entries, so that the result can follow another pickle."""

        def put(self, index: int) -> bytes:
            return pickle.LONG_BINPUT + index.to_bytes(4, "little")

    with containers.writing(job.output, container) as (file, keep):
        writer = (Numbering if container is Container.OUT_OF_BAND else pickler)(file, 5, buffer_callback=keep)
        if has_internals:
            writer.dump_renumbered(content, buffer_numbers(job.key).start, opens_cpu=setup.profile.device in NEEDS_CPU)
        else:
            writer.dump(content)


def _write_as_the_checkout_does(job: Job, content: Any) -> None:
    dump = containers.checkouts_helpers(job.setup.tinygrad_folder)["dump_pickle"]
    if "out_of_band" in inspect.signature(dump).parameters:  # in the first days, when it took an open file
        with job.output.open("wb") as file:
            dump(content, file, out_of_band=True)
    else:
        dump(content, job.output)


def _in_final_form(job: Job, traced: Traced, form: CallForm) -> Any:
    """A quick trace gives a JIT that returns all its results, and changes none of its arguments."""
    from ..adapter import assembled_jit, tensors, wrapping

    jit, results = traced.jit, dict(zip(form["outputs"], results_of(traced.jit)))
    jit.extras = {"results": list(results.values())}
    if job.tools.profile.device == Device.QCOM and job.tools.profile.cross:
        # tinygrad would compile this the first time that it maps a camera's frame.
        text = c.source_of("cache_flush.c")
        code = dataclasses.replace(host_clang(job), arch="arm64,generic").compile_all([text])[text]
        jit.extras["cache_flush"] = assembled_jit.program("cache_flush", code, "CPU", local_size=(1, 1, 1))
    if form["call"] == Call.RETURNS:
        jit.captured.ret = returned({name: results[name] for name in form["shown"]}, by_keyword=form["by_keyword"])
        return jit

    def zeros(side: dict[str, Any]) -> dict[str, Any]:
        return {
            name: tensors.from_numpy(np.zeros(shape, dtype), device) for name, (shape, dtype, device) in side.items()
        }

    given = zeros(dict(sorted(form["inputs"].items())))
    if form["call"] == Call.UPDATES:
        moves = [(given[name], results[output]) for name, output in form["state"].items()]
        return wrapping.wrapped(jit, traced.arguments, given, [], moves, (results[form["shown"][0]],))
    buffers = list(zeros(form["outputs"]).values())
    return wrapping.wrapped(jit, traced.arguments, given, buffers, list(zip(buffers, results.values())), None)
