"""What tinygrad's AMD runtime gives a kernel. A check on the host cannot see that one expects more."""

from tinygrad.runtime.support.elf import elf_loader

_DESCRIPTOR_BYTES, _PROPERTIES = 64, slice(56, 58)
_ARGUMENTS_POINTER, _WARPS_OF_32 = 1 << 3, 1 << 10
_RELATIVE_64 = 5


def what_tinygrad_lacks(code: bytes) -> str | None:
    """For the one kernel of an object file."""
    try:
        _, sections, relocations = elf_loader(code)
    except RuntimeError:  # an undefined symbol
        return "a library's function"
    # It takes whatever starts this section for the descriptor.
    descriptor = next(section.content for section in sections if section.name == ".rodata")
    if len(descriptor) != _DESCRIPTOR_BYTES or any(kind != _RELATIVE_64 for _, _, kind, _ in relocations):
        return "a table or a function beside it"
    if int.from_bytes(descriptor[_PROPERTIES], "little") != _ARGUMENTS_POINTER | _WARPS_OF_32:
        return "more at its launch than its arguments"
    return None
