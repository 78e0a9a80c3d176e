"""How each ONNX operator rounds. One that is not listed is taken to round its operands and its results."""

from collections.abc import Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto

from . import editing


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each float result is one of the operands' elements, but for its sign.
SELECTING = _names("""
    Abs Clip Compress Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND GlobalMaxPool Identity
    Max MaxPool MaxUnpool Min Neg Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Slice SpaceToDepth Split Squeeze
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where
    ConcatFromSequence SequenceAt SequenceConstruct SequenceErase SequenceInsert SplitToSequence
""")
# Exact too, but a small change of the operand leaves the result alone or makes it jump.
DECIDING = _names("""
    ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual NonZero OneHot Range
    Round Sign Unique
""")
RANKING = _names("ArgMax ArgMin Compress NonMaxSuppression NonZero TopK Unique")
SAMPLING = _names("DeformConv GridSample RoiAlign")
CONTROL_FLOW = _names("If Loop Scan SequenceMap")
# One correctly rounded operation. Under the first two, an operand's relative error becomes the result's.
SCALING = _names("Div Mul")
ADDING = _names("Add Sub")
PRODUCTS = _names("""
    AffineGrid Attention Conv ConvTranspose DFT DeformConv Einsum FusedConv FusedGemm FusedMatMul GRU Gemm GemmFastGelu
    GroupQueryAttention LSTM MatMul MatMulNBits MultiHeadAttention RNN STFT TransposeMatMul
""")
# They subtract a mean, and with it any error that all the elements share, as copies of one element do.
CENTRING = _names("GroupNormalization InstanceNormalization LayerNormalization MeanVarianceNormalization")
# Computed by formulas whose error near a zero of the function is that of numbers near 1.
APPROXIMATED = _names("""
    Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Elu Erf FastGelu GRU GeGLU Gelu HardSigmoid HardSwish LSTM
    Log LogSoftmax Mish QuickGelu RNN ReduceLogSum ReduceLogSumExp Selu Sin Sinh SoftmaxCrossEntropyLoss Softplus
    SwiGLU Swish Tan Tanh
""")


def narrows_to_half(node: NodeProto, types: Mapping[str, int]) -> bool:
    exact_as_halves = (TensorProto.FLOAT16, TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8)
    is_to_half = any(item.name == "to" and item.i == TensorProto.FLOAT16 for item in node.attribute)
    return node.op_type == "Cast" and is_to_half and types.get(node.input[0]) not in exact_as_halves


def interpolates(node: NodeProto) -> bool:
    modes = [attribute.s for attribute in node.attribute if attribute.name == "mode"]
    return node.op_type in ("Resize", "Upsample") and modes not in ([], [b"nearest"])


def rounds_interpolated_integers(node: NodeProto) -> bool:
    """onnxruntime truncates those of a plain linear Resize, and rounds the rest, as ONNX does."""
    return any((item.name == "antialias" and item.i) or item.s == b"cubic" for item in node.attribute)


def samples_in_steps(node: NodeProto) -> bool:
    """A RoiAlign drops a sample that leaves the image, and may count them by rounding."""
    return node.op_type == "RoiAlign" or (
        node.op_type == "GridSample" and any(item.s == b"nearest" for item in node.attribute)
    )


def quantises(op: str) -> bool:
    return op in ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm") or op.startswith(("QLinear", "DynamicQuantize"))


def operands_of_products(graph: GraphProto, known: Iterable[str] = ()) -> set[str]:
    """With what they were selected from, which tinygrad lets other readers take from the same image."""
    found = set(known)
    for node in reversed(list(editing.all_nodes(graph))):
        if node.op_type in PRODUCTS or (node.op_type in SELECTING and found & set(node.output)):
            found.update(node.input)
    return found
