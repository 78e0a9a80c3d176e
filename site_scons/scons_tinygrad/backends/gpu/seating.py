"""Which lane of a warp holds what of a matrix step. Each kind of matrix instruction has its own way."""

from dataclasses import dataclass

FRAGMENT = 8  # halves


@dataclass(frozen=True)
class Seating:
    """A lane has one of `seats`, and is one of the parts that share that seat.

    Its rows are its seat and every `seats` after. Its columns of the right operand lie side by side, seat after seat,
    and its sums in each of its rows do so part after part. Of each line it holds `fragments`, one behind the other.
    """

    seats: int
    fragments: int
    step_depth: int
    # In C:
    seat: str
    part: str
    first_depth: str  # the lane's, within a step
    packed_place: str  # the lane's among packed weights, which go by seat and then by depth
    own_sum: str  # in the lane's row `i` and its column `lane`, for a tile's n

    @property
    def packed_places(self) -> int:
        return self.seats * self.step_depth // (FRAGMENT * self.fragments)

    def line_and_depth(self, fragment: str) -> tuple[str, str]:
        """Of one of a lane's fragments: which of the lane's lines it is in, and where it starts."""
        if self.fragments == 1:
            return fragment, "first_depth"
        return f"({fragment} / {self.fragments})", f"first_depth + {fragment} % {self.fragments} * {FRAGMENT}"


# Also that of products in float32, on any GPU.
MMA = Seating(
    seats=8,
    fragments=1,
    step_depth=32,
    seat="LANE / 4",
    part="LANE % 4",
    first_depth="8 * (LANE % 4)",
    packed_place="LANE",
    own_sum="sums[i / 2][lane % {n}][i % 2 * 2 + lane / {n}]",
)

_OWN_SUM_OF_WMMA = "sums[i][lane % ({n} / 2) * 2 + lane / (2 * {n})][lane / ({n} / 2) % 4]"
# Both halves of the warp must hold the same operands. A half gets the sums for the columns of every other lane, so the
# even lanes have the first eight seats.
WMMA_OF_GFX11 = Seating(
    seats=16,
    fragments=2,
    step_depth=16,
    seat="(LANE % 2 * 8 + LANE % 16 / 2)",
    part="LANE / 16",
    first_depth="0",
    packed_place="(LANE % 2 * 8 + LANE % 16 / 2)",
    own_sum=_OWN_SUM_OF_WMMA,
)
WMMA_OF_GFX12 = Seating(
    seats=16,
    fragments=2,
    step_depth=32,
    seat="LANE % 16",
    part="LANE / 16",
    first_depth="16 * (LANE / 16)",
    packed_place="(LANE % 16 * 2 + LANE / 16)",
    own_sum=_OWN_SUM_OF_WMMA,
)
