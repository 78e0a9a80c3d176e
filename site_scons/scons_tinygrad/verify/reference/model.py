"""A model on one engine: its exact results, and trials in which every rounding error is noise."""

import contextlib
import copy
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from ...formats.images import matrix_name
from ...formats.manifest import LENGTHS, TensorSpec
from ...formats.precision import Halves
from .. import padding
from ..image_reference import Picture, pictures_of
from ..lineage import QUIET_TRIALS, SILENT_TRIAL, is_quantised
from ..samples import Arrays
from . import editing, endless_loops, engines, plain, ranges
from .generators import reseeded
from .perturb import Noise, Perturb
from .skeleton import Skeleton

_LOUDER_FOR_TIES = 8
_SPARE_NOISE = 1 << 16  # each site reads one array of noise from a place of its own
_WORK_FOR_A_THREAD, _WORK_FOR_A_SESSION = 200_000, 100_000_000
_WORK_FOR_A_COPIED_BYTE = 10  # of the graph
_EXTREMES = ("ReduceMin", "ReduceMax")

BorrowCores = Callable[[int], contextlib.AbstractContextManager[int]]


def _borrow_none(_wanted: int) -> contextlib.AbstractContextManager[int]:
    return contextlib.nullcontext(0)


@dataclass(frozen=True)
class Exact:
    outputs: Arrays
    trouble: str | None  # how these inputs leave the range in which the model has a meaning
    extremes: dict[str, tuple[float, float]]  # of the tensors that are watched


class Reference:
    def __init__(
        self,
        skeleton: Skeleton,
        halves: Halves,
        engine: str,
        borrow_cores: BorrowCores = _borrow_none,
        watched: Iterable[str] = (),
    ) -> None:
        self.engine, self._weights, self._borrow_cores = engine, skeleton.weights, borrow_cores
        exact = plain.sharpened(skeleton, engine)
        self._noisy = copy.deepcopy(exact)
        perturbed = Perturb(self._noisy.graph, skeleton, halves)
        self._sites, types = perturbed.sites, perturbed.types
        self.outputs = {value.name: perturbed.lineages[value.name] for value in exact.graph.output}
        self._requantised = [name for name, lineage in self.outputs.items() if lineage.requantised]
        self._shaped = list(dict.fromkeys(site.tensor for site in self._sites if site.tensor))
        self._shapes: dict[str | None, tuple[int, ...]] = {None: ()}
        halved = {site.tensor for site in self._sites if site.tensor and site.noise is Noise.FLOAT16}
        self._ranges = [
            *(ranges.of_half(name) for name in self._shaped if name in halved),
            *ranges.of_operands(exact.graph, types, perturbed.varying, halved),
        ]
        probes = [("Shape", name) for name in self._shaped]
        probes += [(op, limits.tensor) for limits in self._ranges for op in _probes_of(limits)]
        self._watched = [name for name in watched if name in perturbed.varying and types.get(name) in editing.FLOATS]
        probes += [(op, name) for name in self._watched for op in _EXTREMES]
        _add_probes(exact.graph, probes)
        self._has_allowance, self._feed_of_loops = endless_loops.any_has_condition(exact.graph), Arrays()
        for model in (exact, self._noisy):
            if self._has_allowance:
                endless_loops.add_allowance(model.graph)
            plain.finish(model, skeleton.weights)
        self._declared = exact.graph.input[: len(skeleton.inputs)]
        self.inputs = {value.name: value.type.tensor_type for value in self._declared}
        self._plain_session = engines.open_session(engine, exact)
        self._specs: Sequence[TensorSpec] = ()
        self.images = skeleton.images  # a build learns their sizes from the compile, and puts them here
        self._last_pictures: tuple[Mapping[str, np.ndarray], dict[str, Picture]] = {}, {}
        self._noise, self._noise_lock = np.zeros(0, np.float32), threading.Lock()

    @functools.cached_property
    def _noisy_session(self) -> engines.Session:
        return engines.open_session(self.engine, self._noisy)

    def exact(self, inputs: Mapping[str, np.ndarray]) -> Exact:
        results = self._run_exactly(self._feed(inputs))
        self._shapes |= {name: tuple(results[_probe("Shape", name)].tolist()) for name in self._shaped}

        def probed(op: str, name: str) -> float:
            return results[_probe(op, name)].item()

        troubles = (
            limits.trouble
            for limits in self._ranges
            if any(limits.excludes(probed(op, limits.tensor)) for op in _probes_of(limits))
        )
        extremes = {name: (probed("ReduceMin", name), probed("ReduceMax", name)) for name in self._watched}
        return Exact(self._outputs(results), next(troubles, None), extremes)

    def _run_exactly(self, feed: Arrays) -> Arrays:
        """Also finds how many iterations the trials that follow may take."""
        if not self._has_allowance:
            return self._plain_session(feed)
        *smaller, largest = endless_loops.ALLOWANCES

        def run(allowance: int) -> Arrays:
            self._feed_of_loops = endless_loops.feed_of_a_trial(allowance)
            return self._plain_session(feed | endless_loops.feed_of_an_exact_run(allowance))

        for allowance in smaller:
            with contextlib.suppress(engines.Unavailable):
                return run(allowance)
        return run(largest)

    @property
    def work(self) -> int:
        """The elements that a run handles. Like the trials, it follows a call of `exact`."""
        return sum(map(math.prod, self._shapes.values())) + sum(array.size for array in self._weights.values())

    def trials(self, inputs: Sequence[Arrays], step: int = 0) -> list[Arrays]:
        """One for each of `inputs`. They are the same on any number of cores."""
        # Noise in a loop or a branch comes from generators within the session, so there the order of the runs matters.
        has_generators = not all(site.tensor for site in self._sites)
        has_own_sessions = has_generators and self._affords_a_session_for_each_trial()
        in_any_order = self.engine == engines.ONNXRUNTIME and (has_own_sessions or not has_generators)
        wanted = len(inputs) - 1 if in_any_order and self.work >= _WORK_FOR_A_THREAD else 0
        trial = functools.partial(self._trial, None if has_own_sessions else self._noisy_session, step)
        with self._borrow_cores(wanted) as spare, ThreadPoolExecutor(spare + 1) as pool:
            return list((pool.map if spare else map)(trial, inputs, range(len(inputs))))

    def _affords_a_session_for_each_trial(self) -> bool:
        """Each one copies the graph, with any weights that lie inside a loop."""
        work = self.work
        return work >= _WORK_FOR_A_SESSION and work >= _WORK_FOR_A_COPIED_BYTE * self._noisy.ByteSize()

    def _trial(self, session: engines.Session | None, step: int, inputs: Arrays, number: int) -> Arrays:
        """An odd trial mirrors the one before it, so that a near tie tips over in one of the two. Generators do not."""
        session = session or engines.open_session(self.engine, reseeded(self._noisy, (number, step)))
        sign, loudness = (-1) ** number * (number != SILENT_TRIAL), _LOUDER_FOR_TIES if number >= QUIET_TRIALS else 1
        strengths = {Noise.FLOAT32: sign, Noise.COORDINATE: sign}
        strengths |= {Noise.FLOAT16: sign * loudness, Noise.BFLOAT16: sign * loudness}
        return self._noisy_outputs(session(self._noisy_feed(inputs, strengths, (number // 2, step))))

    def stepped(self, inputs: Mapping[str, np.ndarray]) -> list[Arrays]:
        """The outputs with the last of several quantisers some steps off, one way and the other."""
        if not self._requantised:
            return []
        feeds = ((sign, self._noisy_feed(inputs, {Noise.STEPS: sign}, (0, 0))) for sign in (1, -1))
        runs = {sign: self._noisy_outputs(self._noisy_session(feed)) for sign, feed in feeds}
        for sign, outputs in runs.items():
            for name in self._requantised:
                if is_quantised(outputs[name]):
                    outputs[name] = outputs[name].astype(np.int32) + sign * int(Noise.STEPS.value) // 2
        return list(runs.values())

    def _noisy_feed(
        self, inputs: Mapping[str, np.ndarray], strengths: Mapping[Noise, int], seed: tuple[int, int]
    ) -> Arrays:
        feed, random = self._feed(inputs) | self._feed_of_loops, np.random.default_rng(seed)
        for name, picture in self._pictures(inputs).items():
            start, size = random.integers(_SPARE_NOISE), picture.levels.size
            unit = self._unit_noise(size + _SPARE_NOISE)[start : start + size].reshape(picture.levels.shape)
            feed[name] = picture.as_input(unit * strengths.get(Noise.FLOAT32, 0))
        for noise, is_factor in dict.fromkeys((site.noise, site.is_factor) for site in self._sites):
            sites = [site for site in self._sites if (site.noise, site.is_factor) == (noise, is_factor)]
            shapes = [self._shapes[site.tensor] for site in sites]
            errors = self._unit_noise(max(map(math.prod, shapes)) + _SPARE_NOISE) * (
                noise.value * strengths.get(noise, 0)
            )
            errors += is_factor
            for site, shape, start in zip(sites, shapes, random.integers(_SPARE_NOISE, size=len(sites))):
                feed[site.input] = errors[start : start + math.prod(shape)].reshape(shape)
        return feed

    def _unit_noise(self, count: int) -> np.ndarray:
        """Of either sign, and never under a half in size, so that no element goes undisturbed."""
        with self._noise_lock:
            if len(self._noise) < count:
                self._noise = np.random.default_rng(0).random(count, np.float32) - np.float32(0.5)
                self._noise += np.copysign(np.float32(0.5), self._noise)
            return self._noise[:count]

    def _feed(self, inputs: Mapping[str, np.ndarray]) -> Arrays:
        return self._weights | plain.feed_for(self._declared, inputs, self._pictures(inputs))

    def _pictures(self, inputs: Mapping[str, np.ndarray]) -> dict[str, Picture]:
        """The trials of a sample all need the same."""
        last, pictures = self._last_pictures
        if any(inputs.get(own) is not last.get(own) for name in self.images for own in (name, matrix_name(name))):
            self._last_pictures = _, pictures = dict(inputs), pictures_of(self.images, inputs)
        return pictures

    def pad_to(self, specs: Sequence[TensorSpec]) -> None:
        """From now on its outputs have the form of a pickle's."""
        self._specs = specs
        if lineages := [self.outputs[spec.name] for spec in specs if spec.lengths]:
            self.outputs[LENGTHS] = functools.reduce(operator.or_, lineages)

    def _outputs(self, results: Arrays) -> Arrays:
        return plain.comparable({name: results[name] for name in self.outputs if name != LENGTHS}, self._specs)

    def _noisy_outputs(self, results: Arrays) -> Arrays:
        """Noise can take a length past a capacity that is enough for the exact run."""
        return self._outputs(padding.cut_to_capacity(results, self._specs))


def _probe(op: str, name: str) -> str:
    return f"scons-tinygrad/{op}/{name}"


def _probes_of(limits: ranges.Range) -> tuple[str, ...]:
    return ("Abs ReduceMin",) if limits.of_sizes else _EXTREMES


def _add_probes(graph: onnx.GraphProto, probes: list[tuple[str, str]]) -> None:
    """Makes an output of each chain of operators on its tensor, in nodes that directly follow the tensor's own."""
    places = {name: place for place, node in enumerate(graph.node) for name in node.output}
    nodes = list(enumerate(graph.node))
    for op, name in dict.fromkeys(probes):
        steps, source = op.split(), name
        for count, step in enumerate(steps, start=1):
            result = _probe(" ".join(steps[:count]), name)
            nodes.append((places.get(name, -1), helper.make_node(step, [source], [result])))
            source = result
        graph.output.append(helper.make_empty_tensor_value_info(_probe(op, name)))
    graph.ClearField("node")
    graph.node.extend(node for _, node in sorted(nodes, key=lambda pair: pair[0]))
