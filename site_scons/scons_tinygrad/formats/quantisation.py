"""A manifest's `quantisation`: what a lower precision costs an artifact, and how to tell that to people."""

from typing import TypedDict

FORMAT = 1
DEFAULT_MAX_ERROR = 0.02
FOLDER = "quantised"  # among a target's build files. It holds the ONNX model that was compiled
_NODES_NAMED = 3


class KeptLayer(TypedDict):
    nodes: list[str]  # the products that read one tensor or one weight, and so share a precision
    precision: str
    share: float  # of the work of all the layers or, if only weights are quantised, of their weights
    errors: dict[str, float]  # of each output, if this layer alone had the precision that was asked for


class Quantisation(TypedDict, total=False):
    """It is empty unless the build quantised the model, or was given a `max_error`."""

    format: int
    precision: str  # as `KeptLayer` words it
    limits: dict[str, float]  # an output that is not here has none
    errors: dict[str, float]  # of the artifact itself, on the frames that were held back
    calibration_frames: int
    held_back_frames: int
    is_seeded: bool  # the build had no frames, and made some up
    layers: int
    kept: list[KeptLayer]  # in a higher precision, the most costly first
    unreached: list[str]  # the products with weights that could not be quantised
    model_sha256: str  # of the quantised ONNX file


def file_name(entry: str) -> str:
    return f"{entry or 'model'}.onnx"


def kept_from_halves(record: Quantisation) -> frozenset[str]:
    """Returns the ONNX nodes whose operands a GPU must not round to halves."""
    kept = record["kept"] if record.get("precision") == "fp16" else ()
    return frozenset(node for layer in kept for node in layer["nodes"])


def title_of(nodes: list[str]) -> str:
    others = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + f" and {others} more" * (others > 0)


def lowered_share(record: Quantisation) -> float:
    return max(1 - sum(layer["share"] for layer in record["kept"]), 0)


def whole_of(record: Quantisation) -> str:
    """Returns what a layer's share is of."""
    return "weights" if "weights" in record["precision"] else "work"


def summary(record: Quantisation) -> str:
    if not record["layers"]:
        return "no layer in a lower precision than the model declares"
    count = record["layers"] - len(record["kept"])
    return (
        f"{record['precision']} in {count} of {record['layers']} layers, "
        f"which have {lowered_share(record):.0%} of the {whole_of(record)}"
    )


def measured_on(record: Quantisation) -> str:
    if record["is_seeded"]:
        return f"{record['held_back_frames']} seeded inputs"
    return f"{record['held_back_frames']} frames that were held back from {record['calibration_frames']} others"


def cost_of(layer: KeptLayer) -> str:
    """Names the output that it would move the most."""
    output, error = max(layer["errors"].items(), key=lambda pair: pair[1])
    return f"{error:.2g} in {output}"


def warnings(record: Quantisation) -> list[str]:
    if not record:
        return []
    found = []
    if record["is_seeded"]:
        measured = f" On seeded ones it is up to {max(record['errors'].values()):.2g}." if record["errors"] else ""
        found.append(f"its error on real inputs is not known.{measured} Give `inputs`, so that `max_error` holds.")
    if lowered_share(record) < 0.5:
        found.append(f"to keep within `max_error` it has {summary(record)}. `scons-tinygrad inspect` lists the rest.")
    return found
