"""A real model, the cases that a build checks it on, and the faults that matter in it."""

import functools
import random

import numpy as np
import onnx

from scons_tinygrad.backends import cpu
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.compiler import interface, pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.verify import cases, locating
from scons_tinygrad.verify.cases import Inside
from scons_tinygrad.verify.plan import ModelPlanner
from scons_tinygrad.verify.reference import engines, parts, plain, skeleton
from scons_tinygrad.verify.reference.model import Reference
from scons_tinygrad.verify.review import Review

from ..harness import SHAPES
from . import faults, inputs

MATTERS = 0.01  # of a channel's range
MACHINE = Machine("x86_64", ("avx", "avx2", "f16c", "fma"))


def skeleton_of(path):
    return skeleton.read(ModelFile(path), Cut())


class Exact:
    """A model, run exactly."""

    def __init__(self, path):
        self.skeleton = skeleton_of(path)
        self.reference = Reference(self.skeleton, Halves.NOWHERE, engines.ONNXRUNTIME)

    def __call__(self, given):
        return self.reference.exact(given).outputs

    def tensors(self, names, given):
        return plain.outputs_of(parts.computing(self.skeleton, names), engines.ONNXRUNTIME, given)


def channel_axis(array):
    return 1 if array.ndim == 4 else array.ndim - 1


class StandIn:
    """Stands for an artifact that has one fault and is otherwise perfect."""

    slices = {}

    def __init__(self, call):
        self.call = call

    def __call__(self, given):
        return self.call(given)

    def reset(self):
        pass


class Subject:
    def __init__(self, name, path, scratch):
        self.path, self.model, self.mutant_path = path, onnx.load(path), scratch / f"{name}-mutant.onnx"
        self.shapes = SHAPES.get(name, {})
        imported = onnx_model.load(self.model, ModelFile(path), self.shapes)
        self.interface = interface.of_model(imported, {}, "CPU")
        self.graph, self.sound = imported.graph, Exact(path)
        self.realistic = inputs.OF_MODEL[name]({spec.name: spec for spec in self.interface.inputs})
        self.truth = self._results(self.sound)

    def _results(self, call):
        """Each output as rows of one channel, over all the realistic inputs."""
        runs = [call(given) for given in self.realistic]
        return {
            name: np.hstack([np.moveaxis(run[name], axis, 0).reshape(first.shape[axis], -1) for run in runs])
            for name, first in runs[0].items()
            for axis in [channel_axis(first)]
        }

    def matters(self, call):
        changed = self._results(call)
        return any(
            not (np.abs(changed[name] - truth).max(1) <= MATTERS * np.ptp(truth, axis=1)).all()
            for name, truth in self.truth.items()
        )

    def mutants(self, count, kinds=faults.KINDS):
        """Each kind's name, a callable with such a fault, and whether it matters. `mutant_path` holds its model."""
        for kind in kinds:
            for seed in range(count):
                if mutant := faults.mutated(self.model, kind, f"{kind.__name__} {seed}"):
                    onnx.save(mutant, self.mutant_path)
                    call = Exact(self.mutant_path)
                    yield kind.__name__.replace("_", " "), call, self.matters(call)

    def stale_outputs(self, count):
        choose, outputs = random.Random(0), self.sound(self.realistic[0])
        for _ in range(count):
            name = choose.choice(list(outputs))
            axis = channel_axis(outputs[name])
            place = (*[slice(None)] * axis, choose.randrange(outputs[name].shape[axis]))
            yield (
                "stale output",
                faults.Stale(self.sound, name, place),
                self.matters(faults.Stale(self.sound, name, place)),
            )

    @functools.cache  # noqa: B019 - there are a dozen subjects at most
    def plan(self, halves):
        return ModelPlanner(Reference(self.sound.skeleton, halves, engines.ONNXRUNTIME), self.interface, {}).plan()

    @functools.cache  # noqa: B019
    def stored(self, halves):
        """The tensors that verification can read from a real artifact for this device."""
        if halves is Halves.IN_PRODUCTS:
            return locating.candidates(self.sound.skeleton)
        program = cpu.compile_graph(pipeline.optimised(self.graph, halves), self.interface, MACHINE)
        return [layer.name for layer in program.layers]

    def is_caught(self, call, halves):
        def look_inside(given):
            found = call.tensors(self.stored(halves), given)
            if halves is Halves.IN_PRODUCTS:
                # As from tinygrad's kernels, they come without names, and have to be found.
                return Inside({}, [array.astype(np.float16).ravel().view(np.uint8) for array in found.values()])
            return Inside(found)

        model, plan = StandIn(call), self.plan(halves)
        review = Review(plan, model, self.interface, look_inside, lambda: self.sound.skeleton, halves, ())
        try:
            cases.run(model, plan.cases, judge=review)
        except cases.Mismatch:
            return True
        return False
