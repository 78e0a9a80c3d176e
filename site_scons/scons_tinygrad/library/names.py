"""Safe and distinct C identifiers for any names, and text that stays text in C."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ..formats.files import sha256_json
from ..formats.manifest import CHECKS, LENGTHS, SIZES, Interface, Manifest, TensorSpec, counter_of
from ..formats.sizes import if_too_large, in_words

VERSION = 1  # of what the header promises of the library
SUFFIXES = (".a", ".so", ".dylib")
_LONGEST = 64
# The keywords of C and C++, and the macros in lower case of their libraries, POSIX, gcc and Qt.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl complex concept const const_cast consteval constexpr constinit continue contract_assert decltype
    default delete do double dynamic_cast else emit enum errno explicit export extern false float for foreach forever
    friend goto h_addr h_errno i386 if imaginary inline int linux long math_errhandling mutable namespace new noexcept
    noreturn not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
    return sched_priority short signals signed sizeof slots static static_assert static_cast stderr stdin stdout
    struct switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unix
    unsigned using virtual void volatile wchar_t while xor xor_eq I st_atime st_ctime st_mtime d_fileno sa_handler
    sa_sigaction si_addr si_band si_fd si_int si_pid si_ptr si_status si_uid si_value si_addr_lsb si_arch si_call_addr
    si_lower si_overrun si_pkey si_stime si_syscall si_timerid si_upper si_utime st_birthtime ifa_broadaddr ifa_dstaddr
    ifc_buf ifc_req input_event_sec input_event_usec nsaddr rr_cksum rr_code rr_seqnum rr_type arp_hln arp_hrd arp_op
    arp_pln arp_pro mld_cksum mld_code mld_maxdelay mld_reserved mld_type w_coredump w_retcode w_stopsig w_stopval
    w_termsig L_ctermid L_cuserid L_tmpnam P_tmpdir""".split()  # noqa: SIM905
)
# The integer types, and whole families of such macros: fields of network structures, formats, and other constants.
_RESERVED_FAMILIES = re.compile(
    r"(u?int|char)\d+_t|(s6_addr|ifr_|icmp6?_|ip6_|nd_(na|ns|ra|rd|rs)_|sigev_)\w*|(PRI|SCN)[bdioux][A-Z0-9]+"
    r"|M_(E|\w*PI|PI_\d|(LN|LOG|SQRT)[0-9_E]+)(l|f\d*x?)|[AP]F_DECnet|(ARPOP|TCP_CA|V4L2)_\w+"
)
_OF_EVERY_LIBRARY = (
    *("open", "close", "reset", "error", "self_test", "pin", "set_stream", "get_state", "set_state", "state", "model"),
    *("open_with", "seed", "exchange", "launch_alone", "operand_bytes"),
    *("open_untested", "open_on", "share_buffer", "share_dma_buf"),
)
OF_THE_C_LIBRARY = ("sem", "shm", "mq", "iconv", "aio")  # which has their `_open` or `_error`


def stem_of(library: str) -> str:
    name = PurePath(library).name
    return os.path.splitext(name)[0].removeprefix("lib")


def prefix_of(library: str) -> str:
    return _identifier(stem_of(library), "model")


def _identifier(name: str, kind: str) -> str:
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST].rstrip("_")
    return words if words[:1].isalpha() else f"{kind}_{words}".rstrip("_")


class Namer:
    """No two that it gives are the same in capitals, so each can also name macros."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def __call__(self, name: str, kind: str) -> str:
        base = _identifier(name, kind)
        base = base.lower() if base.isupper() and len(base) > 1 else base  # any word in capitals may be a macro
        base = f"{base}_{kind}" if base in _RESERVED or _RESERVED_FAMILIES.fullmatch(base) else base
        candidates = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(2)))
        found = next(candidate for candidate in candidates if candidate.upper() not in self._taken)
        self._taken.add(found.upper())
        return found


def is_taken(entry: str) -> bool:
    return entry in _OF_EVERY_LIBRARY or entry in _RESERVED or bool(_RESERVED_FAMILIES.fullmatch(entry))


@dataclass(frozen=True)
class Member:
    identifier: str
    specs: tuple[TensorSpec, ...]  # one for each of its entry's variants

    @property
    def spec(self) -> TensorSpec:
        """Returns that of the variant in which it is largest."""
        return max(self.specs, key=lambda spec: spec.size)

    @property
    def rank(self) -> int:
        """Returns the highest. It differs between variants where a Squeeze drops a listed size of 1."""
        return max(len(spec.shape) for spec in self.specs)

    @property
    def has_shape_function(self) -> bool:
        return any(spec.lengths or spec.shape != self.spec.shape for spec in self.specs)


@dataclass(frozen=True)
class Side:
    """A field of the inputs, in which the caller gives one of the listed sizes, or one in a range."""

    identifier: str
    spans: tuple[range, ...]  # the sizes that each variant takes
    has_range: bool
    if_too_large: str  # a message that says more than its range does

    @property
    def sizes(self) -> str:
        first, last = self.spans[0], self.spans[-1]
        whole = range(first.start, last.stop, last.step)
        return in_words(whole) if self.has_range else str(sorted({span[0] for span in self.spans}))


class Entry:
    """A function that runs a step, with its two structs. A model with no entries has one, whose name is empty."""

    def __init__(self, first_variant: int, interfaces: Sequence[Interface], namer: Namer) -> None:
        first = interfaces[0]
        self.name, self.variants = first.variant.entry, range(first_variant, first_variant + len(interfaces))
        self.function, self.stem = self.name or "run", f"{self.name}_" * bool(self.name)
        inputs, outputs = zip(*(own.inputs for own in interfaces)), zip(*(own.outputs for own in interfaces))
        inner = {LENGTHS, CHECKS, *first.feeds.values()}
        self.inputs = [
            Member(namer(own[0].name, "input"), own)
            for own in inputs
            if own[0].name not in {*first.state_inputs, SIZES}
        ]
        self.outputs = [Member(namer(own[0].name, "output"), own) for own in outputs if own[0].name not in inner]
        identifiers = {member.spec.name: member.identifier for member in self.inputs}
        messages = {own.sides[0]: if_too_large(first, own) for own in first.variant.chosen}
        self.sides = [
            Side(
                namer(f"{identifiers[side[0]]}_dim{side[1]}", "side"),
                tuple(own.variant.spans[side] for own in interfaces),
                side in messages,
                messages.get(side, ""),
            )
            for side in first.variant.spans
        ]


class Names:
    def __init__(self, library: str, interfaces: Sequence[Interface]) -> None:
        """`library` is its path in the project, and there is an interface for each variant."""
        self.prefix, self._library, namer = prefix_of(library), PurePath(library), Namer()
        self.entries: list[Entry] = []
        for name, own in itertools.groupby(interfaces, lambda interface: interface.variant.entry):
            first_variant = self.entries[-1].variants.stop if self.entries else 0
            self.entries.append(Entry(first_variant, list(own), Namer() if name else namer))
        state = {spec.name: spec for own in interfaces for spec in own.inputs if spec.name in own.state_inputs}
        sizes = {counter_of(own.name)[0]: own.name for interface in interfaces for own in interface.variant.growing}
        self.state = [
            Member(namer(sizes.get(name, name), "state"), (spec,)) for name, spec in state.items() if spec.size
        ]

    def seal(self, slices: object) -> str:
        """Ends the names by which the header links, so that no other library is called in its place."""
        structs = [*(side for entry in self.entries for side in (entry.inputs, entry.outputs)), self.state]
        members = [
            [(own.identifier, spec.shape, spec.dtype, repr(spec.image)) for own in struct for spec in own.specs]
            for struct in structs
        ]
        entries = [(entry.name, [side.identifier for side in entry.sides]) for entry in self.entries]
        digest = sha256_json([VERSION, str(self._library.with_suffix("")), members, entries, slices])
        return f"of_header_{digest[:12]}"


def of_library(manifest: Manifest) -> tuple[Names, str]:
    """Returns a library's names, and its seal."""
    names = Names(manifest.name, [own.interface for own in manifest.variants])
    return names, names.seal([own.slices for own in manifest.variants])


def string_literal(text: str | bytes) -> str:
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in data)
        + '"'
    )


def in_comment(text: str) -> str:
    """Without anything that could end one, nest in it, or join the next line to it."""
    return re.sub(r"\*(?=/)|(?<=/)\*|(?<=\?)\?", lambda found: f"\\x{ord(found[0]):x}", ascii(text[:200]))
