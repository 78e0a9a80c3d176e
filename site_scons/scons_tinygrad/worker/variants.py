"""Splits a job into one for each variant of its artifact: each entry, at each listed size and part of a range."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import events
from ..backends.choice import BackendName
from ..errors import Error, choices
from ..formats.artifact import Dimension, Variant
from ..formats.manifest import Interface
from ..formats.onnx_order import needed_in_order, reads
from ..job import Job
from . import dimensions, state_pairs

MAX_VARIANTS = 64
_BY_INPUT = ("shapes", "size_lists", "size_ranges", "constants", "images")


class _Entry(NamedTuple):
    job: Job
    graph: Any  # of its ONNX file, without the weights

    @property
    def inputs(self) -> dict[str, Any]:
        stored = {tensor.name for tensor in self.graph.initializer}
        return {value.name: value for value in self.graph.input if value.name not in stored}

    @property
    def outputs(self) -> list[str]:
        return list(dict.fromkeys([*self.job.request.outputs, *(value.name for value in self.graph.output)]))

    @property
    def declared(self) -> dimensions.Declared:
        return dimensions.Declared.of(self.inputs, self.graph.output)

    @property
    def tensors(self) -> list[str]:
        return [*self.inputs, *(name for node in self.graph.node for name in node.output)]


def of(job: Job) -> list[Job]:
    request = job.request
    if not request.needs_splitting:
        return [job]
    entries = [_opened(_for_entry(job, name)) for name in request.entries] if request.entries else [_opened(job)]
    if request.entries:
        entries = _with_their_own_arguments(entries)
    pairs, hidden = state_pairs.resolved(
        request.state,
        [name for entry in entries for name in entry.inputs if name not in entry.job.request.constants],
        [name for entry in entries for name in entry.outputs],
        hides_all=bool(request.entries),
    )
    if BackendName(job.tools.backend).needs_tinygrad:
        entries = [
            own._replace(job=replace(own.job, request=dimensions.as_lists(own.job.request, pairs))) for own in entries
        ]
    of_state = dimensions.growing(
        [_ranged(own, own.inputs.keys() - own.job.request.constants.keys()) for own in entries], pairs
    )
    for output in (pairs[name] for dimension in of_state for name, _ in dimension.sides):
        if any(output in entry.job.request.outputs for entry in entries):
            raise Error(f"outputs names {output!r}, which is state that grows, and no call returns that. Leave it out.")
        hidden = list(dict.fromkeys([*hidden, output]))
    unasked = [[name for name in hidden if name not in entry.job.request.outputs] for entry in entries]
    entries = list(map(_keeping, entries, unasked))
    read = {name for entry in entries for name in _inputs_after_the_cut(entry)}
    pairs = {name: output for name, output in pairs.items() if name in read}
    sized = (own for entry, left_out in zip(entries, unasked) for own in _by_size(entry, pairs, left_out, of_state))
    jobs = list(itertools.islice(sized, MAX_VARIANTS + 1))
    if len(jobs) > MAX_VARIANTS:
        raise Error(f"its entries and lists of sizes make over {MAX_VARIANTS} variants. List fewer sizes.")
    return jobs


@contextlib.contextmanager
def blamed(job: Job) -> Iterator[None]:
    """Makes an Error say which variant it is of."""
    try:
        yield
    except Error as error:
        variant, onnx = job.request.variant, job.request.onnx
        sizes = ", ".join(f"{size} along axis {axis} of {name!r}" for name, axis, size in variant.sizes)
        ranges = (
            f"{f'{own.low} to ' * (own.low < own.high)}{own.high} along axis {own.sides[0][1]} of {own.sides[0][0]!r}"
            for own in variant.chosen[:1]
        )
        sizes = ", ".join(filter(None, [sizes, *ranges]))
        words = [f"{onnx and onnx.name}, the entry {variant.entry!r}"] * bool(variant.entry)
        if words := words + [f"with {sizes}"] * bool(sizes):
            error.args = (f"{', '.join(words)}: {error}",)
        raise


def report(job: Job, progress: str) -> None:
    events.send(progress=": ".join(filter(None, [job.request.variant.label, progress])))


def check_state(interfaces: Sequence[Interface]) -> None:
    """Refuses state whose form is not the same in all the variants that read it or write it."""
    forms: dict[str, tuple[str, tuple[object, ...]]] = {}
    for interface in interfaces:
        ends = [(spec.name, "input", spec) for spec in interface.inputs if spec.name in interface.state_inputs]
        outputs = {spec.name: spec for spec in interface.outputs}
        ends += [(name, "output", outputs[output]) for name, output in interface.feeds.items()]
        for name, side, spec in ends:
            title = f"{side} {spec.name!r} of {interface.variant.label} ({spec.dtype} {spec.shape})"
            first, form = forms.setdefault(name, (title, (spec.shape, spec.dtype)))
            if form != (spec.shape, spec.dtype):
                raise Error(f"{first} and {title} cannot be one state. Make them alike, or leave it out of `state`.")
    _check_that_it_grows(interfaces)


def _check_that_it_grows(interfaces: Sequence[Interface]) -> None:
    """Refuses state that would stay empty, as a recurrent layer's would if its batch had a range."""
    fed = [own for interface in interfaces for own in interface.variant.growing if own.sides[0][0] in interface.feeds]
    changed = {own.name for own in fed if own.next_size != (("", 0), (own.name, 1))}
    for name, axis in (own.sides[0] for own in fed if own.name not in changed):
        raise Error(
            f"shapes gives a range for axis {axis} of state {name!r}, which starts empty and which no call makes "
            "longer. Give that side one size, or leave it out of `state`."
        )


def _for_entry(job: Job, name: str) -> Job:
    request = job.request
    files = {kind: request.entry_files.get(f"{kind}/{name}") for kind in ("inputs", "known_good")}
    hashes = {kind: job.hashes[f"{kind}/{name}"] for kind, path in files.items() if path}
    own = replace(request, onnx=request.entries[name], entries={}, entry_files={}, variant=Variant(name), **files)  # type: ignore[arg-type]
    return replace(job, request=own, hashes=hashes)


def _opened(job: Job) -> _Entry:
    from ..compiler.frontend import onnx_source

    with blamed(job):
        return _Entry(job, onnx_source.parse(job.float_model).graph)


def _with_their_own_arguments(entries: Sequence[_Entry]) -> list[_Entry]:
    """A name in an argument is for every entry that has such a tensor, and `ENTRY/NAME` is for that entry alone."""
    request, changes = entries[0].job.request, [dict[str, Any]() for _ in entries]
    for argument in (*_BY_INPUT, "tolerance", "max_error", "outputs"):
        given = dict.fromkeys(request.outputs) if argument == "outputs" else getattr(request, argument)
        if not isinstance(given, dict):
            continue
        used, every_name = set[str](), list[str]()
        for entry, change in zip(entries, changes):
            names = set(entry.inputs if argument in _BY_INPUT else entry.tensors)
            if argument in ("tolerance", "max_error"):
                names = set(_chosen(request.outputs, entry, names).values()) or {own.name for own in entry.graph.output}
            keys = _chosen(list(given), entry, names)
            change[argument] = {name: given[key] for key, name in keys.items()}
            used, every_name = used | keys.keys(), [*every_name, *sorted(names)]
        for key in given.keys() - used:
            title = "shapes" if argument.startswith("size_") else argument
            raise Error(f"{title} names {key!r}, which no entry has. {choices(key, [*dict.fromkeys(every_name)])}")
    for change in changes:
        change["outputs"] = tuple(change["outputs"])
    return [_with(entry, **change) for entry, change in zip(entries, changes)]


def _chosen(keys: Sequence[str], entry: _Entry, names: set[str]) -> dict[str, str]:
    """Returns the keys that are for this entry, each with the name that it stands for. Its own keys come last."""
    prefix = f"{entry.job.request.variant.entry}/"
    own = {
        key: key.removeprefix(prefix) for key in keys if key.startswith(prefix) and key.removeprefix(prefix) in names
    }
    return {key: key for key in keys if key in names} | own


def _with(entry: _Entry, **changes: Any) -> _Entry:
    return entry._replace(job=replace(entry.job, request=replace(entry.job.request, **changes)))


def _keeping(entry: _Entry, hidden: Sequence[str]) -> _Entry:
    """`outputs` lists a call's results, so it need not name the state that is not among those."""
    chosen = entry.job.request.outputs
    state = (name for name in hidden if name in entry.outputs)
    return _with(entry, outputs=(*chosen, *state)) if chosen else entry


def _inputs_after_the_cut(entry: _Entry) -> list[str]:
    request = entry.job.request
    needed = {name for node in needed_in_order(entry.graph.node, request.outputs) for name in reads(node)}
    kept = (name for name in entry.inputs if not request.outputs or name in needed or name in request.outputs)
    return [name for name in kept if name not in request.constants]


def _ranged(entry: _Entry, inputs: Collection[str]) -> list[Dimension]:
    with blamed(entry.job):
        return dimensions.ranged(entry.job.request, entry.declared, [name for name in entry.inputs if name in inputs])


def _by_size(
    entry: _Entry, pairs: Mapping[str, str], hidden: Sequence[str], of_state: Sequence[Dimension]
) -> Iterator[Job]:
    """Sides that share a dimension's name have the same size. Others take every combination."""
    request, inputs = entry.job.request, _inputs_after_the_cut(entry)
    outputs = request.outputs or entry.outputs
    variant = replace(
        request.variant,
        reads={name: output for name, output in pairs.items() if name in inputs and output not in outputs},
        writes={name: output for name, output in pairs.items() if name not in inputs and output in outputs},
        hidden=tuple(name for name in hidden if name in outputs),
    )
    state = {name: output for name, output in pairs.items() if name in inputs and output in outputs}
    own = _ranged(entry, inputs)
    declared = dimensions.Declared.of(
        {name: own for name, own in entry.inputs.items() if name in inputs}, entry.graph.output
    )
    with blamed(entry.job):
        listed, lists = _dimensions(entry, pairs, inputs)
        ranged = dimensions.of_entry(own, of_state, declared, [*state, *variant.reads], state | variant.writes)
    if math.prod(map(len, lists.values())) > MAX_VARIANTS:
        raise Error(f"its lists of sizes make over {MAX_VARIANTS} variants. List fewer sizes.")
    for combination in itertools.product(*lists.values()):
        size_of, shapes = dict(zip(lists, combination)), {name: list(own) for name, own in request.shapes.items()}
        sizes = tuple((name, axis, size_of[dimension]) for (name, axis), dimension in listed.items())
        for name, axis, size in sizes:
            shapes[name][axis] = size
        for part in dimensions.in_parts(ranged, is_for_a_gpu=entry.job.tools.backend == BackendName.NVIDIA):
            rooms, sized = (
                dimensions.shapes_with(part, shapes, declared, inputs),
                replace(variant, sizes=sizes, dimensions=part),
            )
            yield _with(entry, shapes=rooms, size_lists={}, size_ranges={}, state=state, variant=sized).job


def _dimensions(
    entry: _Entry, state: Mapping[str, str], inputs: Sequence[str]
) -> tuple[dict[tuple[str, int], object], dict[object, tuple[int, ...]]]:
    """Returns the dimension of each side that has a list, and each dimension's list."""
    request, found, lists = entry.job.request, {}, dict[object, tuple[int, ...]]()
    for name, sides in request.size_lists.items():
        for axis, sizes in ((axis, sizes) for axis, sizes in enumerate(sides) if sizes):
            if name not in entry.inputs:
                raise Error(f"shapes names {name!r}, which is not an input. {choices(name, entry.inputs)}")
            if name not in inputs or name in state or name in request.images:
                raise Error(f"shapes lists sizes for {name!r}, whose shape no call can choose. Give it one shape.")
            declared = entry.inputs[name].type.tensor_type.shape.dim
            named = declared[axis].dim_param if axis < len(declared) else ""
            found[name, axis] = dimension = named if named.isidentifier() else (name, axis)
            if lists.setdefault(dimension, sizes) != sizes:
                raise Error(f"shapes gives dimension {named!r} as both {[*lists[dimension]]} and {[*sizes]}. Use one.")
    return found, lists  # type: ignore[return-value]
