"""Splits the frames into those that calibrate and those that are held back, and refuses a set that cannot do both."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .. import events
from ..errors import Error
from ..formats.manifest import GENERATOR, Interface
from ..verify import samples
from ..verify.image_reference import pictures_of
from ..verify.recording import Place, Recording, spread
from ..verify.reference.engines import Unavailable
from ..verify.samples import Arrays, Kind, Sample

FEWEST, MOST = 8, 512
_STRETCHES = 16  # every fourth is held back. Neighbours in a recording are alike, so they stay on one side
_SEEDS = range(1000, 1000 + 2 * FEWEST, 2)  # even ones give positive floats and full masks, which any model takes
_LEAST_CHANGE = 0.02  # from frame to frame, as a share of how much an input's elements differ from each other
_MOST_WATCHED = 1 << 14  # elements of an input, to tell whether it changes

Call = Callable[[int, Arrays], Arrays]  # takes a variant's number


@dataclass(frozen=True)
class Frame:
    title: str
    variant: int
    read: Callable[[], Arrays]
    carried: Mapping[str, str] = field(default_factory=dict)  # state that comes from the frame before, by its output
    state: Arrays = field(default_factory=dict)  # what the float model has made of that by this frame

    def through(self, call: Call, state: Arrays | None = None) -> Arrays:
        """Returns a model's results. Its own `state` takes the place of the float model's."""
        try:
            return call(self.variant, self.read() | self.state | (state or {}))
        except Unavailable as cause:
            raise Unavailable(f"{self.title}: {cause}. Give `inputs` that the model takes.") from None


Run = Sequence[Frame]  # over which a model carries its own state


@dataclass(frozen=True)
class Split:
    calibration: list[Run]
    held_back: list[Run]


def frames_in(runs: Sequence[Run]) -> list[Frame]:
    return list(itertools.chain(*runs))


def outputs_over(run: Run, call: Call) -> Iterator[Arrays]:
    state: Arrays = {}
    for frame in run:
        yield (outputs := frame.through(call, state))
        state = {name: outputs[output] for name, output in frame.carried.items()}


def seeded(interface: Interface) -> Split:
    kind = Kind.PICTURE if interface.images else Kind.UNIT
    chosen = (samples.at_share(Sample(seed, kind), interface) for seed in _SEEDS)
    runs: list[Run] = [[Frame(own.title, 0, functools.partial(own.for_call, interface))] for own in chosen]
    return Split(runs[::2], runs[1::2])


def recorded(recording: Recording, interfaces: Sequence[Interface], call: Call) -> Split:
    """If the frames leave out the model's state, they are a sequence, and `call` works out the state of each."""
    is_sequence = bool(_carried(recording, recording.read(recording.files[0]).missing, interfaces[0]))
    files = recording.files[:MOST] if is_sequence else spread(recording.files, MOST)
    frames, watched, seen = list[Frame](), list[Arrays](), set[bytes]()
    for done, file in enumerate(files):
        events.now_and_then(f"reading file {done + 1} of {len(files)}")
        variant, found, missing = recording.read(file)
        carried, numbers = _carried(recording, missing, interfaces[variant]), range(len(found))
        for number in numbers[: MOST - len(frames)] if is_sequence else spread(numbers, MOST // len(files)):
            title = f"{file}" + f", frame {number}" * (len(found) > 1)
            given = {name: array for name, array in found[number].items() if name not in missing}
            _refuse_nan(title, given)
            read = functools.partial(recording.sample_at, Place(file, number))
            _refuse_harmful_infinity(frame := Frame(title, variant, read, carried), given, call)
            is_new = (digest := _digest(given)) not in seen
            if is_new:
                seen.add(digest)
                watched.append(_watched(given, interfaces[variant]))
            if is_new or is_sequence:  # the copy of a frame that calibration saw is not held back from it
                frames.append(frame)
    _refuse_too_few(recording, watched)
    return _split(_with_state(frames, call) if is_sequence else frames, is_sequence=is_sequence)


def _carried(recording: Recording, missing: frozenset[str], interface: Interface) -> dict[str, str]:
    """State that grows starts empty in each frame, as at a prompt."""
    fixed = [spec.name for spec in interface.inputs if spec.name in missing - {GENERATOR} and not spec.varying]
    for name in missing.intersection(interface.variant.reads):
        raise Error(
            f"{recording.path}: its frames lack {name!r}, which another entry writes, so the error would be measured "
            "on zeros. Save that state in each frame."
        )
    return {name: interface.state[name] for name in fixed}


def _refuse_nan(title: str, inputs: Arrays) -> None:
    for name in (name for name, array in inputs.items() if array.dtype.kind == "f" and np.isnan(array).any()):
        raise Error(f"{title}: input {name!r} holds a NaN, so no error can be measured on it. Remove that frame.")


def _refuse_harmful_infinity(frame: Frame, inputs: Arrays, call: Call) -> None:
    """A mask may hold infinities, and so may a depth image that the model clips."""
    names = [name for name, array in inputs.items() if array.dtype.kind == "f" and np.isinf(array).any()]
    for output, array in frame.through(call).items() if names else ():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise Error(
                f"{frame.title}: input {names[0]!r} holds an infinity, and the float model's {output!r} then holds a "
                "NaN, so no error can be measured on it. Remove that frame."
            )


def _digest(inputs: Arrays) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(array.tobytes()).digest() for array in inputs.values())).digest()


def _watched(inputs: Arrays, interface: Interface) -> Arrays:
    """Returns some elements of each input, as the model gets it."""
    given = inputs | {name: picture.as_input() for name, picture in pictures_of(interface.images, inputs).items()}
    return {
        name: np.nan_to_num(array.ravel()[:: array.size // _MOST_WATCHED | 1].astype(np.float64), posinf=0, neginf=0)
        for name, array in given.items()
    }


def _refuse_too_few(recording: Recording, watched: Sequence[Arrays]) -> None:
    remedy = f"Give at least {FEWEST} from different scenes, and better 100."
    if len(watched) < FEWEST:
        count = f"{len(watched)} different frame{'s' * (len(watched) > 1)}"
        raise Error(f"{recording.path}: it holds only {count}, too few to hold some back and measure. {remedy}")
    if not any(_changes([frame[name] for frame in watched if name in frame]) for name in watched[0]):
        raise Error(f"{recording.path}: its frames are all alike, so they say little of the error on others. {remedy}")


def _changes(frames: Sequence[np.ndarray]) -> bool:
    if len({frame.size for frame in frames}) > 1:
        return True
    if not (stack := np.stack(frames)).size:
        return False
    changes = stack.std(0)
    # One large reading that stays the same must not hide the small ones that do not.
    many_change = np.mean(changes > 0.25 * np.abs(stack).mean(0)) > 0.25
    return bool(many_change or np.sqrt(np.mean(changes**2)) > _LEAST_CHANGE * stack.std())


def _with_state(frames: Sequence[Frame], call: Call) -> list[Frame]:
    found = [frames[0]]
    for before, frame, outputs in zip(frames, frames[1:], outputs_over(frames, call)):
        found.append(replace(frame, state={name: outputs[output] for name, output in before.carried.items()}))
    return found


def _split(frames: Sequence[Frame], *, is_sequence: bool) -> Split:
    count, split = min(_STRETCHES, len(frames)), Split([], [])
    for number in range(count):
        stretch = frames[number * len(frames) // count : (number + 1) * len(frames) // count]
        side = split.held_back if number % 4 == 2 else split.calibration
        side.extend([stretch] if is_sequence else ([frame] for frame in stretch))
    return split
