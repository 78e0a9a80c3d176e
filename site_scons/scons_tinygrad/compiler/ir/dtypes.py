"""The element types that a graph computes in."""

import ml_dtypes
import numpy as np

BOOL = np.dtype(np.bool_)
HALF, FLOAT, DOUBLE = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
ALL = (BOOL, HALF, FLOAT, DOUBLE, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
# Only a constant's data has these types, and its value is a float32. The exception is what `narrow_products` makes.
BFLOAT = np.dtype(ml_dtypes.bfloat16)
FLOATS_OF_8_BITS = tuple(
    np.dtype(getattr(ml_dtypes, f"float8_{own}")) for own in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
)
SMALL_FLOATS = (BFLOAT, *FLOATS_OF_8_BITS)
FLOATS_OF_16_BITS = (HALF, BFLOAT)
FLOATS_OF_16_OR_32_BITS = (*FLOATS_OF_16_BITS, FLOAT)

Number = bool | int | float


class Unsupported(Exception):
    """A valid model asks for something that we cannot compute. The message completes "it ..."."""

    def __init__(self, *arguments: object, remedy: str = "Export the model with other operators there.") -> None:
        super().__init__(*arguments)
        self.remedy = remedy


class NeedsFixedLength(Unsupported):
    """One of the node's inputs has a length that depends on the data, and the node could be computed if it had none."""


class NotConstant(Unsupported):
    """Of a setting, such as a shape. The arguments are its tensor and perhaps, as for any other, the cause."""


def require(dtype: np.dtype) -> np.dtype:
    if dtype not in ALL and dtype != BFLOAT:
        raise Unsupported(f"computes with the type {dtype}", remedy=remedy_for(dtype))
    return dtype


def remedy_for(dtype: np.dtype) -> str:
    """For a type that we lack."""
    wanted = "float32 or float16" if "float" in dtype.name else "floats, booleans, or integers of 8 bits or more"
    return f"Export the model with {wanted} in its place."


def is_float(dtype: np.dtype) -> bool:
    """numpy does not know that a bfloat16 is one."""
    return dtype.kind == "f" or dtype == BFLOAT


def bits(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize


def signed_like(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{bits(dtype)}")


def unsigned_like(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{bits(dtype)}")


def extremes(dtype: np.dtype) -> tuple[Number, Number]:
    """The least value and the greatest."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
