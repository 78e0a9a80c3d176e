"""Safe and distinct C identifiers for any names, and text that stays text in C."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import PurePath

from ..formats.files import sha256_json
from ..formats.manifest import CHECKS, LENGTHS, Interface, TensorSpec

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


@dataclass(frozen=True)
class Member:
    identifier: str
    spec: TensorSpec


class Names:
    def __init__(self, library: str, interface: Interface) -> None:
        """`library` is its path in the project."""
        self.prefix, self._library, namer = prefix_of(library), PurePath(library), Namer()
        inputs = [spec for spec in interface.inputs if spec.name not in interface.state]
        outputs = [spec for spec in interface.outputs if spec.name not in (LENGTHS, CHECKS, *interface.state.values())]
        self.inputs = [Member(namer(spec.name, "input"), spec) for spec in inputs]
        self.outputs = [Member(namer(spec.name, "output"), spec) for spec in outputs]
        state = [spec for spec in interface.inputs if spec.name in interface.state and spec.size]
        self.state = [Member(namer(spec.name, "state"), spec) for spec in state]

    def seal(self, slices: object) -> str:
        """Ends the names by which the header links, so that no other library is called in its place."""
        members = [
            [(member.identifier, member.spec.shape, member.spec.dtype, repr(member.spec.image)) for member in side]
            for side in (self.inputs, self.outputs, self.state)
        ]
        digest = sha256_json([VERSION, str(self._library.with_suffix("")), members, slices])
        return f"of_header_{digest[:12]}"


def ports_of(interface: Interface) -> tuple[dict[str, int], dict[str, int]]:
    """The number of each input, and of each output."""
    own = interface.without_empty()
    inputs = {spec.name: port for port, spec in enumerate(own.inputs)}
    return inputs, {spec.name: port for port, spec in enumerate(own.outputs, len(inputs))}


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
