"""Makes the generator of a model's random operators explicit, as state. Compiler and reference start from that.

A *stream* is one int64, and a random node draws its element `n` from the counter `stream + n`. Each such node gets its
stream as one more input, so that it is an ordinary function of its inputs. Two operators of our own make the streams:

    stream, next_state = Start(state)    # the state is (seed, calls), and stream = mix(mix(seed) + calls)
    stream = Fork<salt>(parent)          # mix(parent + salt)

A counter gives 32 bits by Widynski's Squares, with the first of KEYS. `mix` joins those to the 32 of the second key.
"""

import hashlib
from typing import Any

from ..errors import Error
from .manifest import GENERATOR, NEXT_GENERATOR
from .onnx_order import all_graphs, branches, name_of, needed_in_order, opset_of

DOMAIN = "scons-tinygrad"
OPERATORS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# Squares needs an odd key whose hexadecimal digits are not zero, and do not repeat within a half.
KEYS = (0x9E3B7C14D5A862F7, 0x6B1D4F82C7E5A913)
_INT64, _INT_ATTRIBUTE = 7, 2
_OPSET_WHERE_SCAN_HAS_NO_BATCH = 9


def add_generator(model: Any) -> None:
    """Does nothing to a model that draws no numbers, or has its generator already."""
    graph, threading = model.graph, _Threading(model)
    needed = needed_in_order(graph.node, [value.name for value in graph.output])
    if any(node.domain == DOMAIN for node in needed) or not any(map(threading.draws, needed)):
        return
    stream = f"{DOMAIN}/stream"
    threading.give_streams(graph, stream)
    _prepend(graph, "Start", GENERATOR, [stream, NEXT_GENERATOR])
    _declare(graph.input, len(graph.input), GENERATOR, [2])
    _declare(graph.output, len(graph.output), NEXT_GENERATOR, [2])
    for function in threading.functions.values():
        function.input.append(stream)
        threading.give_streams(function, stream)
    for owner in (model, *threading.functions.values()):
        owner.opset_import.add(domain=DOMAIN, version=1)


class _Threading:
    def __init__(self, model: Any) -> None:
        self._opset = opset_of(model)
        self.functions: dict[tuple[str, str, str], Any] = {}  # those that draw
        self._parameters: dict[tuple[str, str, str], int] = {}
        has_draws = any(node.op_type in OPERATORS for graph in all_graphs(model) for node in graph.node)
        for _ in model.functions if has_draws else ():  # each round finds at least the callers of the last one's
            for function in (own for own in model.functions if any(map(self.draws, own.node))):
                key = function.domain, function.name, function.overload
                self.functions[key], self._parameters[key] = function, len(function.input)

    def draws(self, node: Any) -> bool:
        if node.op_type in OPERATORS and node.domain in ("", "ai.onnx"):
            return True
        is_a_call = (node.domain, node.op_type, node.overload) in self.functions
        return is_a_call or any(self.draws(inner) for branch in branches(node) for inner in branch.node)

    def give_streams(self, graph: Any, parent: str) -> None:
        """A node's stream follows from its output's name, so cutting a model leaves the other nodes' draws alone."""
        for node in [node for node in graph.node if self.draws(node) and any(node.output)]:
            stream = _fork(graph, parent, f"{DOMAIN}/stream/{next(filter(None, node.output))}")
            if node.op_type == "If":
                for branch in branches(node):
                    self.give_streams(branch, stream)
            elif branches(node):
                self._carry(node, stream)
            else:
                _pad(node.input, self._parameters.get((node.domain, node.op_type, node.overload), 0))
                node.input.append(stream)

    def _carry(self, node: Any, stream: str) -> None:
        """Each iteration forks the next one's stream from its own."""
        if node.op_type == "Loop":
            _pad(node.input, 2)
            place, carried, conditions = len(node.input), len(node.input) - 2, 1
        elif node.op_type == "Scan" and self._opset >= _OPSET_WHERE_SCAN_HAS_NO_BATCH:
            place = carried = len(node.input) - sum(own.i for own in node.attribute if own.name == "num_scan_inputs")
            conditions = 0
        else:
            raise Error(f"node {name_of(node)!r} draws random numbers in a {node.op_type}. Export it as a Loop.")
        (body,), own = branches(node), f"{stream}/iteration"
        self.give_streams(body, own)
        _declare(body.input, place, own, [])
        _declare(body.output, conditions + carried, _fork(body, own, f"{stream}/next"), [])
        node.name = name_of(node)  # which could otherwise become that of the new output
        node.input.insert(place, stream)
        _pad(node.output, carried)
        node.output.insert(carried, f"{stream}/last")


def _fork(graph: Any, parent: str, name: str) -> str:
    salt = int.from_bytes(hashlib.sha256(name.encode(errors="backslashreplace")).digest()[:8], "little") >> 1
    _prepend(graph, "Fork", parent, [name]).attribute.add(name="salt", type=_INT_ATTRIBUTE, i=salt)
    return name


def _prepend(graph: Any, operator: str, source: str, results: list[str]) -> Any:
    graph.node.insert(0, type(graph.node[0])(op_type=operator, domain=DOMAIN, input=[source], output=results))
    return graph.node[0]


def _pad(names: Any, count: int) -> None:
    names.extend([""] * (count - len(names)))


def _declare(values: Any, place: int, name: str, shape: list[int]) -> None:
    value = values.add(name=name)
    value.type.tensor_type.elem_type = _INT64
    value.type.tensor_type.shape.SetInParent()
    for size in shape:
        value.type.tensor_type.shape.dim.add(dim_value=size)
    values.insert(place, value)
    del values[-1]
