"""A limit on how long a call may take, which a build file gives in `budget` and the manifest carries to the robot."""

from dataclasses import dataclass

from ..errors import Error

LOWEST_RATE_HZ = 0.1  # the hundred calls that a deadline needs then take a quarter of an hour
HIGHEST = 1e6


@dataclass(frozen=True)
class Deadline:
    p99_ms: float
    rate_hz: float | None = None  # None: each call follows the last at once

    def __str__(self) -> str:
        return f"{self.p99_ms:g} ms" + (f" at {self.rate_hz:g} Hz" if self.rate_hz else "")


def milliseconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= HIGHEST:
        raise Error(f"{name} is {value!r}. Give a number above 0, of up to {HIGHEST:.0f} milliseconds.")
    return float(value)


def rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not LOWEST_RATE_HZ <= value <= HIGHEST:
        raise Error(f"{name} is {value!r}. Give the calls in a second, from {LOWEST_RATE_HZ:g} to {HIGHEST:.0f}.")
    return float(value)
