"""Cross-builds for an NVIDIA GPU in this process, and calls the kernels as the build's verification runs them."""

from unittest import mock

import numpy as np

from scons_tinygrad.backends.gpu import tile_search
from scons_tinygrad.runtime import variants
from scons_tinygrad.worker import verify


def drawn_tiles(seed, chosen=None):
    """Gives each kernel one of its candidates at random, and notes it in `chosen`."""
    random, chosen = np.random.default_rng(seed), {} if chosen is None else chosen

    def draw(name, candidates):
        # Staged tiles have six numbers, and are drawn more often, however few of the candidates they are.
        pool = [own for own in candidates if len(own) == 6] * (random.random() < 0.7) or candidates
        return chosen.setdefault(name, pool[random.integers(len(pool))])

    return mock.patch.object(tile_search, "as_tuned", lambda _: draw)


def emulated(builder, model, arch, **options):
    """Returns a model that can be called as a loaded one is."""
    found, padded = [], verify._padded

    def noting(job, manifest, engines):
        found.append(variants.model_of("emulated", manifest, engines))
        return padded(job, manifest, engines)

    with mock.patch.object(verify, "_padded", noting):
        builder.build(model, profile=f"cross-cuda:{arch}", **options)
    found[0].reset()
    return found[0]
