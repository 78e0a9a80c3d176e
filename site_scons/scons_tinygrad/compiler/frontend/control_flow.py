"""If, Loop, Scan and SequenceMap. Each gets a function that imports one of its graphs on given inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from ...errors import Error
from ...formats.manifest import MAX_ITERATIONS, Trouble
from ..ir import checks, functions, integers, loops, ragged, tensors
from ..ir.dtypes import INT64, NeedsFixedLength, NotConstant, Unsupported
from ..ir.graph import Graph, Value, constant
from ..ir.interpreter import interpret
from ..ir.ragged import Tensor, TensorList
from ..ops.sequences import stacked
from ..passes.unroll import MAX_ITERATIONS as MAX_WRITTEN_OUT

Run = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]
# Of an iteration's number and what it is given: whether another follows, what it carries on, and a row of each stack.
Iteration = Callable[[Value, list[Any]], tuple[Value, list[Any], list[Any]]]
_USUAL_STACK_ELEMENTS, _FEWEST_ROWS = 1 << 18, 1024  # of what a loop with no count stacks


def _one(x: Value) -> Value:
    return integers.simplified(tensors.reshape(x, ()))


def branch(run: Run, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto) -> list[Any]:
    """On data, it selects between the results of both. `skip_untaken` later makes real branches of them."""
    condition = _one(condition)
    if condition.data is not None:
        return run(then_branch if condition.data.item() else else_branch, [])
    try:
        with checks.only_if(condition):
            if_true = run(then_branch, [])
        with checks.only_if(~condition):
            if_false = run(else_branch, [])
        return [_either(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
    except (Error, Unsupported) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise NotConstant(condition, f"cannot have both its branches ({cause})") from None


def _either(condition: Value, first: Any, second: Any) -> Any:
    if first is None or second is None:
        raise Unsupported("one gives an empty optional")
    if isinstance(first, TensorList):
        if len(first.items) != len(second.items):
            raise Unsupported("their sequences differ in length")
        return TensorList(tuple(_either(condition, *pair) for pair in zip(first.items, second.items)))
    first, second = ragged.as_ragged(first), ragged.as_ragged(second)
    if first.rank != second.rank:
        raise Unsupported(f"they give the shapes {first.shape} and {second.shape}")
    lengths = {}
    for axis, sizes in enumerate(zip(first.shape, second.shape)):
        lengths[axis] = condition.select(first.size_along(axis), second.size_along(axis))
        first, second = first.with_room(axis, max(sizes)), second.with_room(axis, max(sizes))
    return ragged.of(condition.select(first.padded, second.padded), lengths)


def loop(
    run: Run, limit: Value | None = None, starts: Value | None = None, *initial: Any, body: onnx.GraphProto
) -> list[Any]:
    def iteration(number: Value, carried: list[Any]) -> tuple[Value, list[Any], list[Any]]:
        ranks = (len(value.type.tensor_type.shape.dim) for value in body.input)
        own = [tensors.reshape(x, [1] * rank) for x, rank in zip((number.convert(INT64), constant(True)), ranks)]
        goes_on, *results = run(body, [*own, *carried])
        return _one(goes_on), results[: len(initial)], results[len(initial) :]

    limit = _one(limit) if limit else constant(np.iinfo(INT64).max)
    return _iterations(
        iteration, limit, _one(starts) if starts else constant(True), list(initial), len(body.output) - 1
    )


def scan(
    run: Run,
    *inputs: Any,
    body: onnx.GraphProto,
    opset: int,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Any]:
    if not all(x is None or isinstance(x, Value) for x in inputs):
        raise NeedsFixedLength("is given a tensor whose length depends on the data")
    if opset < 9:
        return _scan_of_batches(run, *inputs, body=body, num_scan_inputs=num_scan_inputs, directions=directions)
    initial, scanned = list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])
    for place, axis in enumerate(scan_input_axes):
        scanned[place] = tensors.move_axis(scanned[place], axis, 0)
    for place in np.flatnonzero(scan_input_directions).tolist():
        scanned[place] = tensors.cut(scanned[place], 0, step=-1)
    if len({x.shape[0] for x in scanned}) > 1:
        raise ValueError("the lengths that it scans differ")

    def iteration(number: Value, carried: list[Any]) -> tuple[Value, list[Any], list[Any]]:
        results = run(body, [*carried, *(loops.row_at(x, number) for x in scanned)])
        return constant(True), results[: len(initial)], results[len(initial) :]

    results = _iterations(iteration, constant(scanned[0].shape[0]), constant(True), initial, len(body.output))
    for place in (np.flatnonzero(scan_output_directions) + len(initial)).tolist():
        results[place] = tensors.cut(results[place], 0, step=-1)
    for place, axis in enumerate(scan_output_axes, start=len(initial)):
        results[place] = tensors.move_axis(results[place], 0, axis)
    return results


def _scan_of_batches(
    run: Run, lengths: Value | None, *inputs: Value, directions: Sequence[int], **attributes: Any
) -> list[Any]:
    """Opset 8 scans each item of a batch."""
    if lengths:
        raise Unsupported("has sequence lengths")
    items = (
        scan(run, *(tensors.at(x, 0, item) for x in inputs), opset=9, scan_input_directions=directions, **attributes)
        for item in range(inputs[0].shape[0])
    )
    return [loops.stack(results) for results in zip(*items)]


def each_item(run: Run, *inputs: Any, body: onnx.GraphProto) -> list[Any]:
    count = len(inputs[0].items)
    columns = [x.items if isinstance(x, TensorList) else [x] * count for x in inputs]
    results = [run(body, items) for items in zip(*columns, strict=True)]
    return [TensorList(tuple(result[place] for result in results)) for place in range(len(body.output))]


def _iterations(iteration: Iteration, limit: Value, starts: Value, initial: list[Any], results: int) -> list[Any]:
    """What is carried out of the last iteration, and then the stacks."""
    most = max(integers.one(limit).high, 0) * integers.one(starts).high
    if not (trial := _tried(iteration, min(most, MAX_ITERATIONS), initial)):
        return _written_out(iteration, limit, starts, initial, results)
    graph, rows = trial
    known = _counted(graph, most, initial)
    most = most if known is None else known
    if not most:
        return [*initial, *(constant(np.zeros((0, *row.shape), row.dtype)) for row in rows)]
    if known is None or limit.data is None or starts.data is None:
        return _until_it_ends(iteration, most, limit, starts, initial, sum(row.size for row in rows))
    if most > MAX_ITERATIONS:
        raise Unsupported(f"takes over {MAX_ITERATIONS} iterations")
    finals, stacks = loops.repeat(most, initial, lambda number, carried: iteration(number, carried)[1:])
    return [*finals, *stacks]


def _tried(iteration: Iteration, count: int, initial: list[Any]) -> tuple[Graph, list[Value]] | None:
    """Traces one iteration, if all can be alike. Inputs and outputs are numbered: its own, then what it carries."""
    if not all(isinstance(x, Value) for x in initial):
        return None
    number, given = loops.stand_ins(max(count, 2), initial)
    try:
        with checks.collecting():
            goes_on, carried, rows = iteration(number, given)
    except Error:
        return None  # it may need the iteration's number as a constant
    if not all(isinstance(x, Value) for x in (*carried, *rows)):
        return None
    if [(x.shape, x.dtype) for x in carried] != [(x.shape, x.dtype) for x in given]:
        return None
    sides = ({str(place): x for place, x in enumerate(side)} for side in ([number, *given], [goes_on, *carried]))
    return Graph(*sides), rows


def _counted(iteration: Graph, most: int, initial: list[Value]) -> int | None:
    """How many iterations its own condition allows, if that follows from constants, as a counter's does."""
    if (always := iteration.outputs["0"].data) is not None:
        return most if always else min(most, 1)
    names, needed = {value: name for name, value in iteration.inputs.items()}, {"0"}
    while True:
        counter = Graph(iteration.inputs, {name: iteration.outputs[name] for name in needed})
        read = {names.get(leaf, "") for leaf in counter.sources()}
        if "" in read or any(initial[int(name) - 1].data is None for name in read - {"0"}):
            return None
        if read <= needed:
            break
        needed |= read
    counter = Graph({name: iteration.inputs[name] for name in needed}, counter.outputs)
    state = {name: initial[int(name) - 1].array() for name in needed - {"0"}}
    for number in range(min(most, MAX_ITERATIONS + 1)):
        state = interpret(counter, state | {"0": np.array(number)})
        if not state["0"]:
            return number + 1
    return most


def _until_it_ends(
    iteration: Iteration, most: int, limit: Value, starts: Value, initial: list[Value], row_elements: int
) -> list[Tensor]:
    """A loop that may take more iterations than ours can gets a bound, and a call that reaches it fails."""
    bound, limit = most, limit.convert(INT64)
    if most > MAX_ITERATIONS:
        bound = min(max(_USUAL_STACK_ELEMENTS // max(row_elements, 1), _FEWEST_ROWS), MAX_ITERATIONS)

    def step(number: Value, state: list[Value]) -> tuple[list[Value], list[Value]]:
        _, done, *given = state
        goes_on, carried, rows = iteration(number, given)
        done += 1
        return [goes_on & (done < limit), done, *carried], rows

    first = [starts & (limit > 0), constant(0, INT64), *initial]
    (would_go_on, done, *finals), stacks = loops.repeat(bound, first, step, has_condition=True)
    if bound < most:
        checks.fail_if(would_go_on, Trouble.ITERATIONS, bound)
    return [*finals, *(ragged.of(rows, {0: functions.at_most(done, bound)}) for rows in stacks)]


def _written_out(iteration: Iteration, limit: Value, goes_on: Value, carried: list[Any], results: int) -> list[Any]:
    """For iterations that differ, as when a sequence or a tensor grows."""
    if limit.data is None:
        raise NotConstant(limit)
    iterations: list[list[Any]] = []
    while len(iterations) < limit.data.item():
        if goes_on.data is None:
            raise NotConstant(goes_on, "ends where the data says, and its iterations differ in their shapes")
        if not goes_on.data.item():
            break
        if len(iterations) == MAX_WRITTEN_OUT:
            raise Unsupported(f"has over {MAX_WRITTEN_OUT} iterations that differ in their shapes")
        goes_on, carried, rows = iteration(constant(len(iterations)), carried)
        iterations.append(rows)
    if not iterations and results > len(carried):
        raise Unsupported("stacks the results of no iterations")
    return [*carried, *(stacked(rows, 0) for rows in zip(*iterations))]


OPERATORS: dict[str, Callable[..., list[Any]]] = {"If": branch, "Loop": loop, "Scan": scan, "SequenceMap": each_item}
