"""The generator of the random operators, in Python's own integers."""

import hashlib

import numpy as np

WORD = 1 << 64
KEYS = (0x9E3B7C14D5A862F7, 0x6B1D4F82C7E5A913)


def squares(counter, key):
    x = y = counter * key % WORD
    for addend in (y, y + key, y):
        high, low = divmod((x * x + addend) % WORD, 1 << 32)
        x = low << 32 | high
    return (x * x + y + key) % WORD >> 32


def mix(counter):
    return squares(counter, KEYS[0]) << 32 | squares(counter, KEYS[1])


def uniform_draws(seed, call, output, count):
    """Returns what a RandomUniform with that output gives, outside any loop."""
    salt = int.from_bytes(hashlib.sha256(f"scons-tinygrad/stream/{output}".encode()).digest()[:8], "little") >> 1
    stream = mix(mix(mix(seed) + call) + salt)
    return np.float32([((squares(stream + place, KEYS[0]) >> 9) + 0.5) / 2**23 for place in range(count)])
