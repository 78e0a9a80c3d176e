"""The quantise phase: chooses each layer's precision, and writes the model that the later phases then take."""

from __future__ import annotations

import collections
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, inliner

from ..backends.choice import BackendName
from ..compiler.frontend import onnx_source
from ..errors import Error
from ..formats import quantisation
from ..formats.artifact import Device
from ..formats.files import sha256_file
from ..formats.manifest import Interface
from ..formats.onnx_order import name_of, opset_of
from ..formats.precision import Halves, Precision
from ..formats.quantisation import KeptLayer, Quantisation
from ..host import cores
from ..job import Job
from ..quantise import frames, layers, search, writing
from ..quantise.calibration import Calibration, InParallel, Layer
from ..quantise.frames import Run, Split
from ..quantise.measuring import Gauge
from ..quantise.stand_in import StandIn
from ..verify.recording import Recording, spread
from ..verify.reference import editing, skeleton
from . import source, variants
from .board import Board, Topic
from .promise import Promise, measured_outputs

_OPSET_WITH_BROADCASTING = 7
_MOST_THREADS = 8  # each holds all the layers' inputs for one frame
# The stand-in has the artifact's own integers, but a GPU rounds more tensors to halves than it does.
_AIM_WITH_INTEGERS, _AIM_WITH_HALVES = 0.97, 0.7
_PROBE_MULTIPLICATIONS = 1e12  # for measuring what each layer costs
_FEWEST_PROBES, _MOST_PROBES = 2, 96  # a few frames may hold most of a detector's error


def run(job: Job, board: Board) -> None:
    if job.request.quantises and (device := job.tools.profile.device) not in (Device.CPU, Device.CUDA):
        if job.tools.backend != BackendName.OPENCL:
            raise Error(
                f"only our kernels for a CPU, NVIDIA and OpenCL keep quantised weights small. This is for {device}. "
                "Leave out `weights` and precision='int8'."
            )
        if not job.request.weights:
            raise Error(
                "OpenCL would compute int8 as floats, and gain nothing. Use weights='int8' or precision='fp16'."
            )
    promises = {}
    for entry, of_entry in itertools.groupby(variants.of(job), lambda own: own.request.variant.entry):
        jobs = list(of_entry)
        interfaces = list(map(_interface_of, jobs))
        with variants.blamed(jobs[0]):
            promises[entry] = _Quantiser(jobs[0], interfaces).promise()
    board.post(Topic.PROMISES, promises)


def _interface_of(job: Job) -> Interface:
    with variants.blamed(job), source.suggesting_cuts(job, job.float_model):
        variants.report(job, "reading the float model")
        return source.read(job, job.float_model)[1].interface


def _in_parallel(lock_folder: Path, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    with cores.borrow(lock_folder, _MOST_THREADS - 1) as spare, ThreadPoolExecutor(spare + 1) as pool:
        started = collections.deque[Future[Any]]()
        for item in items:
            started.append(pool.submit(work, item))
            if len(started) > 2 * spare + 1:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


class _Quantiser:
    """Works on one entry, whose sizes all share one quantised model."""

    def __init__(self, job: Job, interfaces: Sequence[Interface]) -> None:
        self._job, self._request, self._interfaces, self._file = job, job.request, interfaces, job.float_model
        self._outputs = measured_outputs(interfaces[0])
        self._limits = job.request.error_limits(self._outputs)
        self._stand_in = StandIn(skeleton.read(self._file, job.request.cut), interfaces[0].images)
        model = onnx_source.parse(self._file)
        self._model: onnx.ModelProto = inliner.inline_local_functions(model) if model.functions else model
        self._in_parallel: InParallel = functools.partial(_in_parallel, job.lock_folder)

    def promise(self) -> Promise:
        request, split = self._request, self._split()
        found = self._layers(split)
        choice, kept = self._searched(found, split) if found and self._limits else ([0] * len(found), [])
        record: Quantisation = {
            "format": quantisation.FORMAT,
            "precision": min((own.forms[0].precision for own in found), default="float"),
            "limits": self._limits,
            "calibration_frames": len(frames.frames_in(split.calibration)) if request.inputs else 0,
            "held_back_frames": len(frames.frames_in(split.held_back)),
            "is_seeded": not request.inputs,
            "layers": len(found),
            "kept": kept,
        }
        if request.quantises:
            record["unreached"] = self._unreached(found)
            variants.report(self._job, "writing the quantised model")
            path = self._job.quantised_model
            writing.save(self._model, self._file, search.replacements_of(found, choice), request.outputs, path)
            record["model_sha256"] = sha256_file(path)
        return Promise(record, split.held_back)

    def _split(self) -> Split:
        if not (path := self._request.inputs):
            return frames.seeded(self._interfaces[0])
        recording = Recording(path, self._interfaces, self._job.hashes.get("inputs"))
        return frames.recorded(recording, self._interfaces, self._stand_in.opened({}))

    def _layers(self, split: Split) -> list[Layer]:
        request, constants = self._request, layers.Constants(self._model, self._file)
        # Weights that are fitted to made-up inputs would suit real ones less than plainly rounded weights do.
        seen = [] if request.weights and not request.inputs else frames.frames_in(split.calibration)
        calibration = Calibration(self._stand_in, constants, seen, self._in_parallel)
        if not request.quantises:
            narrows = Halves.IN_PRODUCTS in self._job.halves
            return calibration.in_halves(self._float_products()) if narrows else []
        if (opset := opset_of(self._model)) < _OPSET_WITH_BROADCASTING:
            raise Error(f"its opset is {opset}, and quantising needs 7 or later. Export it with a newer one.")
        operators = {node.output[0]: node.op_type for node in editing.all_nodes(self._stand_in.model.graph)}
        products = layers.products_of(self._model, constants, self._stand_in.varying)
        products = [own for own in products if operators.get(own.result) == own.node.op_type]
        if request.precision == Precision.INT8:
            found, argument = calibration.in_integers(products), "precision='int8'"
        else:
            found, argument = (
                calibration.with_small_weights(products, 4 if request.weights == "int4" else 8),
                "`weights`",
            )
        if not (found or request.variant.entry):
            remedy = f"Leave out {argument}."
            if any(own.is_nested for own in products) and not request.weights:
                remedy = "Calibration cannot look inside an If or a Loop. Export it without one, or use weights='int8'."
            raise Error(f"it has no convolution or matrix product with float weights that can be quantised. {remedy}")
        return found

    def _float_products(self) -> list[onnx.NodeProto]:
        stand_in = self._stand_in
        return [
            node
            for node in stand_in.model.graph.node
            if node.op_type in layers.PRODUCTS
            and len(node.input) > 1
            and node.output[0] in stand_in.varying
            and stand_in.types.get(node.output[0]) == TensorProto.FLOAT
        ]

    def _unreached(self, found: Sequence[Layer]) -> list[str]:
        reached, varying = {name for layer in found for name in layer.nodes}, self._stand_in.varying
        return [
            name_of(node)
            for node in editing.all_nodes(self._model.graph)
            if node.op_type in (*layers.PRODUCTS, "GRU", "LSTM", "RNN")
            and not varying.isdisjoint(node.output)
            and not varying.issuperset(node.input[:2])
            and name_of(node) not in reached
        ]

    def _searched(self, found: Sequence[Layer], split: Split) -> tuple[search.Choice, list[KeptLayer]]:
        proxies = {name: self._stand_in.floats_before(name) for name in self._limits}
        has_halves = not self._request.quantises or self._request.precision == Precision.FP16
        goal = search.Goal(self._limits, _AIM_WITH_HALVES if has_halves else _AIM_WITH_INTEGERS, proxies)
        folder, tensors = self._job.scratch / "float outputs", [*self._limits, *itertools.chain(*proxies.values())]

        def open_probe() -> Gauge:
            runs, watched = _probes(found, split.calibration), list(dict.fromkeys(tensors))
            return Gauge(self._stand_in, runs, watched, folder / "probe", self._in_parallel)

        try:
            held_back = Gauge(self._stand_in, split.held_back, list(self._limits), folder, self._in_parallel)
            return search.search(found, goal, held_back, open_probe)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _probes(found: Sequence[Layer], runs: Sequence[Run]) -> list[Run]:
    """Returns the frames on which each layer is tried alone. A larger model gets fewer."""
    work = sum(layer.work for layer in found)
    # Where only weights are counted, each is taken to be used for a hundred tokens or pixels.
    multiplications = work * (100 if "weights" in found[0].forms[0].precision else 1) * len(found)
    count = min(max(int(_PROBE_MULTIPLICATIONS / multiplications), _FEWEST_PROBES), _MOST_PROBES)
    return [run[:count] for run in spread(runs, max(count // len(runs[0]), 1))]
