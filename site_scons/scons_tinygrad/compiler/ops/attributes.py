"""What is known of attributes apart from the definitions: which cannot matter, and which values the others may have.

A definition must read every other attribute of its operator. A test holds each to ONNX's and onnxruntime's schemas.
"""

from collections.abc import Mapping
from typing import Any

from ..ir.dtypes import Unsupported

_ANY = ""  # in place of an operator's name
_PLUGIN = ("plugin_version", "plugin_namespace")

# By operator and attribute, why it cannot change a result.
INERT = {
    (_ANY, "consumed_inputs"): "was a hint for reusing memory",
    (_ANY, "output_sequence"): "said whether a recurrent layer's first output is wanted, as the node's outputs do",
    (_ANY, "round_mode"): "concerns float8e8m0, which is refused",
    (_ANY, "seed"): "gives way to the caller's seed. A Dropout's concerns training, which is refused",
    ("Attention", "rotary_embedding_dim"): "concerns do_rotary, which is refused",
    **{("EfficientNMS_TRT", name): "tells TensorRT where to find its plugin" for name in _PLUGIN},
    ("EmbedLayerNormalization", "mask_index_type"): "serves onnxruntime's inference of shapes",
    ("Gemm", "broadcast"): "allowed what later opsets always do",
    **{
        ("GroupQueryAttention", name): "concerns a quantised cache or norms of its own, which are refused"
        for name in ("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    },
    ("MatMulNBits", "accuracy_level"): "allows rounding the activations, and so also leaving them as they are",
    ("Optional", "type"): "is the type of a value that is not there",
    ("Range", "stash_type"): "is the type of a running sum, and each element is worked out alone",
    ("SequenceEmpty", "dtype"): "is the type of items that are not there",
    ("TopK", "sorted"): "allows any order, and so the sorted one",
}

# For those that a definition tells apart by exclusion, so that a misspelt value would pass for another.
_CHOICES: dict[tuple[str, str], tuple[Any, ...]] = {
    (_ANY, "auto_pad"): ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"),
    **{
        (name, "direction"): ("forward", "reverse", "bidirectional")
        for name in ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM")
    },
    **{(name, "mode"): ("DCR", "CRD") for name in ("DepthToSpace", "SpaceToDepth")},
    **{(name, "mode"): ("nearest", "linear", "bilinear", "cubic") for name in ("Resize", "Upsample")},
    ("BitShift", "direction"): ("LEFT", "RIGHT"),
    ("EfficientNMS_TRT", "box_coding"): (0, 1),
    ("GatedRMSNorm", "activation"): ("silu", "swish", "sigmoid"),
    ("Gelu", "approximate"): ("none", "tanh"),
    **{(name, "activation"): (0, 1) for name in ("GroupNorm", "SkipGroupNorm")},
    ("LpNormalization", "p"): (1, 2),
    ("MRotaryEmbedding", "mrope_layout"): (0, 1),
    ("Resize", "keep_aspect_ratio_policy"): ("stretch", "not_larger", "not_smaller"),
    ("Resize", "nearest_mode"): ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    ("RoiAlign", "coordinate_transformation_mode"): ("half_pixel", "output_half_pixel"),
    ("RoiAlign", "mode"): ("avg", "max"),
    ("TensorScatter", "mode"): ("linear", "circular"),
}


def is_inert(operator: str, attribute: str) -> bool:
    return (operator, attribute) in INERT or (_ANY, attribute) in INERT


def to_be_read(operator: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a node's attributes without the inert ones, and refuses a value that has no meaning."""
    for name, value in attributes.items():
        known = _CHOICES.get((operator, name)) or _CHOICES.get((_ANY, name))
        if known and value not in known:
            raise Unsupported(f"has the {name} {value!r}, which is none of {', '.join(map(repr, known))}")
    return {name: value for name, value in attributes.items() if not is_inert(operator, name)}
