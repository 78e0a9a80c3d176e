"""The families of OpenCL GPUs that our kernels are shaped for, as data.

The numbers come from the makers' guides and from open drivers. None has been fitted to times on such a GPU.
"""

from typing import NamedTuple


class Family(NamedTuple):
    name: str  # a profile's `arch`
    multiprocessors: int  # of a usual member, in units that do about 128 multiply-adds in a cycle
    workgroup: int  # the most work items that a kernel may need in one workgroup
    registers: int  # the vectors of four floats that a work item can keep, and leave room for enough others
    load_cost: int  # the multiply-adds that take as long as loading one such vector
    reads_images: bool  # which pass through a faster cache than buffers do
    has_doubles: bool
    machine: str  # the CPU that is usually beside it


GENERIC = Family("generic", 6, 256, 32, 12, reads_images=False, has_doubles=True, machine="x86_64")
# A shader core of an Adreno 630 holds 2 * (96 // registers) waves, so 24 registers leave it eight.
ADRENO = Family("adreno", 2, 128, 24, 16, reads_images=True, has_doubles=False, machine="arm64")
# From Bifrost on, a work item has 64 registers of one float each.
MALI = Family("mali", 4, 64, 16, 16, reads_images=False, has_doubles=False, machine="arm64")
FAMILIES = {family.name: family for family in (GENERIC, ADRENO, MALI)}


def family_of(device_name: str) -> Family:
    return next((family for name, family in FAMILIES.items() if name in device_name.lower()), GENERIC)
