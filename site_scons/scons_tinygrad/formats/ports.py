"""Numbers an artifact's variants, inputs and outputs as the C runtime knows them."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from .manifest import Interface, Manifest


class Ports(NamedTuple):
    """One variant's port numbers, by name. An empty tensor has none."""

    inputs: dict[str, int]
    outputs: dict[str, int]
    state: dict[str, int]  # of the whole artifact


class Placed(NamedTuple):
    """A variant, and where the C runtime has it among the others."""

    manifest: Manifest
    number: int
    ports: Ports
    first_launch: int


def placed_variants(whole: Manifest) -> list[Placed]:
    variants = whole.variants
    firsts = itertools.accumulate((len(own.kernels) for own in variants), initial=0)
    return list(map(Placed, variants, itertools.count(), ports_among([own.interface for own in variants]), firsts))


def ports_among(interfaces: Sequence[Interface]) -> list[Ports]:
    """All the inputs come before all the outputs. Variants that read the same state share its port.

    So does an output that is written in place.
    """
    numbers: dict[Hashable, int] = {}

    def number_of(key: Hashable) -> int:
        return numbers.setdefault(key, len(numbers))

    variants = list(enumerate(interface.without_empty() for interface in interfaces))
    inputs = [
        {
            spec.name: number_of(spec.name if spec.name in own.state_inputs else (place, spec.name))
            for spec in own.inputs
        }
        for place, own in variants
    ]
    state = {key: number for key, number in numbers.items() if isinstance(key, str)}
    outputs = []
    for place, own in variants:
        shared = {output: name for name, output in own.state.items() if output in own.variant.in_place}
        outputs.append({spec.name: number_of(shared.get(spec.name, (spec.name, place))) for spec in own.outputs})
    return [Ports(*sides, state) for sides in zip(inputs, outputs)]
