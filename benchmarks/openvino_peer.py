"""Opens a model in OpenVINO, with the same settings in every benchmark."""

import sys


def compiled(path, threads, shapes=None):
    sys.modules["openvino_telemetry"] = None  # it then uses a stub
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    core, model = openvino.Core(), path
    if shapes:
        (model := core.read_model(path)).reshape(shapes)
    return core.compile_model(model, "CPU", settings)
