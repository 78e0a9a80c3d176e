"""Gives arrays that hold the same bits one identity, so that equal weights are found and kept once."""

import hashlib
import weakref
from collections.abc import Hashable

import numpy as np

_SAMPLES = 64
_known: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def interned(array: np.ndarray) -> np.ndarray:
    """Returns the first living array with this one's type, shape and bits.

    A few elements tell most weights apart, so an array is read whole only if another one looks like it.
    """
    if array.dtype.hasobject or array.itemsize not in (1, 2, 4, 8):
        return array
    bits = _distinct_bits(array)
    samples = bits.flat[:: (bits.size // _SAMPLES) | 1].tobytes()
    first = _known.setdefault((array.dtype, array.shape, bits.shape, samples), array)
    if bits.size < 2 * _SAMPLES or _are_equal(_distinct_bits(first), bits):
        return first
    digest = hashlib.sha256(np.ascontiguousarray(bits).data).digest()
    return _known.setdefault((array.dtype, array.shape, bits.shape, len(digest), digest), array)


def _distinct_bits(array: np.ndarray) -> np.ndarray:
    """An axis that numpy only broadcasts is read once."""
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    return distinct.view(f"u{array.itemsize}")


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first.__array_interface__ == second.__array_interface__ or np.array_equal(first, second)
