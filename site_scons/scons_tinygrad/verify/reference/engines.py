"""The two programs that can run a reference, best first."""

import importlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np
import onnx

from ...errors import Error, first_line

Session = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]
_FATAL_ONLY = 4
# A model with so many weights runs on several threads. Their number changes the last bits, so it is the same anywhere.
_LARGE_ELEMENTS, _THREADS_OF_A_LARGE_MODEL = 100_000_000, 16


class Unavailable(Error):
    """An engine is missing, or cannot run this model or these inputs."""


def import_onnxruntime() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # a build should call nobody
    return importlib.import_module("onnxruntime")


def _onnxruntime(model: onnx.ModelProto) -> Session:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    elements = sum(math.prod(dim.dim_value for dim in own.type.tensor_type.shape.dim) for own in model.graph.input)
    options.intra_op_num_threads = _THREADS_OF_A_LARGE_MODEL if elements >= _LARGE_ELEMENTS else 1
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the graph's own order, a probe runs right after its tensor is made, and does not keep it in memory.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    # This check searches a list of the inputs for each input, and a noisy model has one for every node. The library
    # repeats the check in C++, in linear time.
    session._validate_input = lambda _names: None
    names = [value.name for value in model.graph.output]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def _evaluator(model: onnx.ModelProto) -> Session:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def run(feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with warnings.catch_warnings(action="ignore"):
            results = evaluator.run(None, dict(feed))
        return {name: np.asarray(result) for name, result in zip(evaluator.output_names, results)}

    return run


ONNXRUNTIME, EVALUATOR = "onnxruntime", "onnx's reference evaluator"
_OPENERS = {ONNXRUNTIME: _onnxruntime, EVALUATOR: _evaluator}
BEST_FIRST = tuple(_OPENERS)


def open_session(engine: str, model: onnx.ModelProto) -> Session:
    try:
        session = _OPENERS[engine](model)
    except ImportError:
        raise Unavailable(f"{engine} is not installed") from None
    except Exception as error:
        raise Unavailable(f"{engine} cannot load the model ({first_line(error)})") from None

    def run(feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return session(feed)
        except MemoryError:
            raise
        except Exception as error:
            raise Unavailable(f"{engine} cannot run the model ({first_line(error)})") from None

    return run
