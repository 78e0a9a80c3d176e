"""Makes a copy of a graph in which each rounding error is an input, which the caller fills with noise."""

import enum
import functools
import operator
from collections import defaultdict
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto, helper

from ...formats.onnx_order import opset_of
from ...formats.precision import Halves, Precision
from ..lineage import Lineage
from . import editing, long_sums, operators
from .editing import FLOATS, HALVES, Rewrite
from .generators import Generators
from .skeleton import Skeleton
from .small_types import SMALL_FLOATS

# The errors that we inject are this many times the real ones. In fp32 a result that is near a tie then tips over in the
# trials long before it could in an artifact. Much more in fp16 can take a network far from where it really works.
FLOAT32_GAIN, FLOAT16_GAIN = 256, 2
_SHARED = 1 / 16  # the part of its terms' noise that is left in a long sum, as if they had 256 different values


class Noise(enum.Enum):
    """Each kind's largest error."""

    FLOAT32 = FLOAT32_GAIN * 2.0**-24
    FLOAT16 = FLOAT16_GAIN * 2.0**-11
    BFLOAT16 = FLOAT16_GAIN * 2.0**-8
    COORDINATE = 2.0**-20
    STEPS = 6  # of a quantiser, in trials of their own


_OF_16_BITS = {Noise.FLOAT16: Precision.FP16, Noise.BFLOAT16: Precision.BF16}


@dataclass(frozen=True)
class Site:
    input: str
    tensor: str | None  # whose shape the input takes. If none can be known, the input is one number
    noise: Noise
    is_factor: bool  # else the input is added


class Perturb(Rewrite):
    def __init__(self, graph: GraphProto, skeleton: Skeleton, halves: Halves) -> None:
        """The graph is a rewritten copy of the skeleton's."""
        super().__init__()
        inputs = skeleton.inputs
        self.sites: list[Site] = []
        self._inputs, self._halves = inputs, halves
        self._generators = Generators(self, graph, opset_of(skeleton.model))
        self.varying = editing.varying_tensors(graph, inputs)
        self._unsized = editing.of_varying_size(graph, self.varying)
        narrows = Halves.IN_PRODUCTS in halves
        self._images = operators.operands_of_products(graph, skeleton.stored_as_halves) if narrows else set()
        self._bfloats = skeleton.bfloats if Halves.AS_BFLOATS in halves else frozenset()
        # A loop's weights get their noise as an input too. To draw it in each iteration would take minutes.
        outer = (*(value.name for value in graph.input), *(name for node in graph.node for name in node.output))
        self._shaped_like = {name: name for name in outer if name not in self.varying}
        self._exposed = editing.reaching_outputs(graph, lambda op: op in operators.PRODUCTS or operators.quantises(op))
        self._carried: dict[str, Noise] = {}  # what a tensor's elements are already off by
        self._computed_halves: set[str] = set()
        self._rounded_inputs: dict[str, str] = {}
        self.lineages: defaultdict[str, Lineage] = defaultdict(Lineage)
        self.apply(graph)
        graph.input.extend(helper.make_tensor_value_info(site.input, TensorProto.FLOAT, None) for site in self.sites)

    def begin(self) -> None:
        for name in self._inputs if not self.depth else ():
            if self.types[name] in FLOATS and (noise := self._noise_of(name)) in _OF_16_BITS:
                self._rounded_inputs[name] = self._scaled(name, name, noise)
                self._carried[name], self.lineages[name] = noise, Lineage(_OF_16_BITS[noise])

    def rewrite(self, node: NodeProto) -> None:
        if not self.varying.intersection(node.output):
            self._keep_constant(node)
            return
        if noise := self._noise_of_cast(node):
            name, node.input[0] = node.input[0], self._scaled(node.input[0], node.input[0], noise)
            self.keep(node)
            self.lineages[node.output[0]] = self.lineages[name] | Lineage(_OF_16_BITS[noise])
            return
        given, results, first_site = editing.operands(node), list(node.output), len(self.sites)
        floats = [name for name in given if self.types.get(name) in FLOATS]
        if floats and results[0] and self._rounds_operands(node.op_type) and not operators.quantises(node.op_type):
            # onnx infers nothing after an operator that it lacks.
            self.types[results[0]] = self.types.get(results[0]) or self.types[floats[0]]
        node.input[:] = [self._operand(node, name) for name in node.input]
        self.keep(node)
        for position, name in enumerate(results):
            if self.types.get(name) in FLOATS:
                self._result(node, position, floats)
        self.lineages |= dict.fromkeys(results, self._lineage(node, given, results[0], self.sites[first_site:]))

    def _noise_of_cast(self, node: NodeProto) -> Noise | None:
        """Where an earlier error tips the rounding to 16 bits, the result is off by a whole step."""
        if operators.narrows_to_half(node, self.types) and node.input[0] in self._carried:
            return Noise.FLOAT16
        is_to_bfloat = any(item.name == "to" and item.i == TensorProto.BFLOAT16 for item in node.attribute)
        return Noise.BFLOAT16 if self._bfloats and is_to_bfloat and self.types.get(node.input[0]) in FLOATS else None

    def _result(self, node: NodeProto, position: int, floats: list[str]) -> None:
        op, name = node.op_type, node.output[position]
        noise, carried = self._noise_of(name), [self._carried.get(item) for item in floats if item in self.varying]
        if self._rounds_result(op, noise, carried):
            node.output[position] = self.fresh_name()
            self._round(node, self._stepped(node, node.output[position], name), name, noise)
        elif op not in operators.DECIDING and carried and None not in carried:
            self._carried[name] = next(own for own in (Noise.FLOAT32, *_OF_16_BITS) if own in carried)

    def _lineage(self, node: NodeProto, given: list[str], result: str, sites: list[Site]) -> Lineage:
        op, lineage = node.op_type, functools.reduce(operator.or_, map(self.lineages.__getitem__, given), Lineage())
        if operators.quantises(op):
            lineage |= Lineage(Precision.INT8, requantised=lineage.precision is Precision.INT8)
        for noise in _OF_16_BITS.keys() & {site.noise for site in sites}:
            lineage |= Lineage(_OF_16_BITS[noise])
        decides = op in operators.DECIDING and (op != "Cast" or self.types.get(result) not in FLOATS)
        decides |= op in ("TopK", "NonMaxSuppression") or operators.samples_in_steps(node)
        jumps = decides and self.types.get(given[0]) in FLOATS
        # What is looked up by a rounded number can be anything at all, like an index.
        ranks = op in operators.RANKING or (op.startswith("Gather") and self.lineages[given[1]].jumps)
        ranks |= op == "MaxPool" and len(node.output) > 1
        sampled = op in operators.SAMPLING and not self.varying.isdisjoint(given[1:])
        rounded = op == "Cast" and any(item.name == "to" and item.i in SMALL_FLOATS for item in node.attribute)
        return lineage | Lineage(jumps=jumps, ranks=ranks, sampled=sampled, rounded=rounded and jumps)

    def _keep_constant(self, node: NodeProto) -> None:
        """Engines differ in where they round a constant that they compute in halves."""
        computes = self._rounds_operands(node.op_type) or node.op_type in operators.SCALING | operators.ADDING
        if self._computed_halves.intersection(node.input) or (
            computes and "Constant" not in node.op_type and self.types.get(node.output[0]) in HALVES
        ):
            self._computed_halves.update(node.output)
        if self.depth and node.op_type == "Cast" and node.input[0] in self._shaped_like:
            self._shaped_like[node.output[0]] = self._shaped_like[node.input[0]]
        self.keep(node)

    def _noise_of(self, name: str) -> Noise:
        if name in self._bfloats:
            return Noise.BFLOAT16
        return Noise.FLOAT16 if self._is_declared_half(name) or name in self._images else Noise.FLOAT32

    def _is_declared_half(self, name: str) -> bool:
        return Halves.AS_DECLARED in self._halves and self.types.get(name) in HALVES

    @staticmethod
    def _rounds_operands(op: str) -> bool:
        simple = operators.SELECTING, operators.DECIDING, operators.CONTROL_FLOW, operators.SCALING, operators.ADDING
        return not any(op in family for family in simple)

    @staticmethod
    def _rounds_result(op: str, noise: Noise, carried: list[Noise | None]) -> bool:
        if op == "Cast":
            return noise in _OF_16_BITS
        if op in operators.SCALING:
            return noise in _OF_16_BITS or not carried or None in carried
        return not any(op in family for family in (operators.SELECTING, operators.DECIDING, operators.CONTROL_FLOW))

    def _operand(self, node: NodeProto, name: str) -> str:
        """A sum's error follows the size of its terms, not its own, so the terms are disturbed too."""
        op, noise = node.op_type, self._noise_of(name)
        if name in self._rounded_inputs or self.types.get(name) not in FLOATS:
            return self._rounded_inputs.get(name, name)
        if name in self.varying:
            carried = self._carried.get(name)
            disturbed = self._rounds_operands(op) and not (carried and carried.value >= noise.value)
            if op in operators.CENTRING and not disturbed:
                disturbed, noise = True, Noise.FLOAT32
        elif name in self._computed_halves and op != "Resize":
            disturbed, noise = True, Noise.FLOAT16
        else:
            # The float constants of a quantised operator are its scales.
            disturbed = operators.quantises(op) or (op in operators.PRODUCTS and noise in _OF_16_BITS)
        rounded = self._scaled(name, name, noise) if disturbed else name
        if op == "GridSample" and name == node.input[1] and name in self.varying:
            # A coordinate near 0 is rounded again when it is counted from the edge.
            return self.emit("Add", rounded, self._site(name, name, Noise.COORDINATE, is_factor=False))
        return rounded

    def _stepped(self, node: NodeProto, exact: str, name: str) -> str:
        """Shows what a few steps of the last quantiser come to in the outputs."""
        is_last = node.op_type == "DequantizeLinear" and name in self._exposed
        if not (is_last and self.lineages[node.input[0]].requantised):
            return exact
        step = self.emit("ReduceMax", node.input[1], keepdims=0)
        return self.emit("Add", exact, self.emit("Mul", step, self._site(exact, name, Noise.STEPS, is_factor=False)))

    def _round(self, node: NodeProto, exact: str, name: str, noise: Noise) -> None:
        if node.domain or node.op_type in operators.APPROXIMATED:
            # An Adreno image is rounded only when it is stored, after the formula.
            formula = noise if self._is_declared_half(name) else Noise.FLOAT32
            exact = self.emit("Add", exact, self._site(exact, name, formula, is_factor=False))
        elif operators.interpolates(node):
            # Its weights are off by the rounding of a coordinate, however small they are.
            exact = self._off_by_largest(exact, name, node.input[0], Noise.COORDINATE)
        elif node.op_type in ("DFT", "STFT"):
            # A fast transform spreads its errors over all frequencies, even those that are exactly zero.
            is_halved = Halves.IN_PRODUCTS in self._halves
            exact = self._off_by_largest(exact, name, exact, Noise.FLOAT16 if is_halved else Noise.COORDINATE)
        elif long_sums.is_marked(node):
            exact = self._off_by_shared_errors(node, exact, name)
        self._scaled(exact, name, noise, into=name)
        self._carried[name] = noise

    def _off_by_shared_errors(self, node: NodeProto, exact: str, name: str) -> str:
        """Noise cancels in a long sum. Errors that its terms share do not, such as those of equal pixels."""
        settings = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        sizes = self.emit(node.op_type, self.emit("Abs", node.input[0]), *node.input[1:], **settings)
        error = self._site(exact, name, self._noise_of(name), is_factor=False)
        return self.emit("Add", exact, self.emit("Mul", self.emit("Mul", sizes, self.constant(_SHARED)), error))

    def _off_by_largest(self, exact: str, name: str, measure: str, noise: Noise) -> str:
        largest = self.emit("ReduceMax", self.emit("Abs", measure), keepdims=0)
        return self.emit("Add", exact, self.emit("Mul", largest, self._site(exact, name, noise, is_factor=False)))

    def _scaled(self, exact: str, name: str, noise: Noise, into: str = "") -> str:
        factor = self._site(exact, name, noise, is_factor=True)
        is_exact_in_halves = self._is_declared_half(name) and not (
            name in self.varying or name in self._computed_halves
        )
        if noise is not Noise.FLOAT16 or self.types[name] == TensorProto.DOUBLE or is_exact_in_halves:
            return self.emit("Mul", exact, factor, into=into)
        # Halves under 6e-5 lose digits. Rounding a smaller copy magnifies that loss as the factor does the rest.
        gain = self.constant(FLOAT16_GAIN)
        small = self.emit("Cast", self.emit("Div", self.emit("Mul", exact, factor), gain), to=TensorProto.FLOAT16)
        return self.emit("Mul", self.emit("Cast", small, to=TensorProto.FLOAT), gain, into=into)

    def _site(self, exact: str, name: str, noise: Noise, *, is_factor: bool) -> str:
        tensor = self._shaped_like.get(name) if self.depth else None if name in self._unsized else name
        site = Site(self.fresh_name(), tensor, noise, is_factor)
        self.sites.append(site)
        error = site.input
        if site.tensor is None:
            neutral = self.constant(is_factor)
            spread = self._generators.like(exact, len(self.sites))
            error = self.emit("Add", self.emit("Mul", self.emit("Sub", error, neutral), spread), neutral)
        return self.emit("Cast", error, to=TensorProto.DOUBLE) if self.types[name] == TensorProto.DOUBLE else error
