"""Register tiles and cache blocks, as they follow from the processor."""

from dataclasses import dataclass

from stridewise_codegen_numba.machine import LINE_BYTES, Machine

TALL, SHORT = 6, 4
"""The heights of register tiles. Two short ones avoid a tall one that is mostly empty."""
UNROLL = 4
"""The steps of depth in one turn of a tile's loop."""
PATCH_STRIP = 192
"""The most places of a convolution that are multiplied at a time. Among so many, those at a border fill tiles too."""
DOT_ROWS, DOT_COLUMNS = 4, 3
LONGEST_COPIED_DEPTH = 640
LARGEST_HEAD = 384
"""Bounds that keep every block inside the second cache."""
LINE_FLOATS = LINE_BYTES // 4
PLANES = 3
"""Tiles of scores that the gradient of attention holds at a time."""
LONGEST = 1 << 40
"""More than any sequence has."""
NEGLIGIBLE = -80.0
"""A score this far below its row's largest gets no weight. A denormal one would make the products many times slower."""
FEW_QUERIES = 8
"""Up to this many queries use a key so briefly that packing it does not pay."""


@dataclass(frozen=True)
class Geometry:
    lanes: int
    registers: int
    vectors: int
    """The width of a tall tile: its sums, one row of the panel and a broadcast fill the registers."""
    panel_floats: int
    """The panels that one thread keeps at a time: a good third of the second cache."""

    @staticmethod
    def of(machine: Machine) -> "Geometry":
        lanes = machine.vector_bytes // 4
        return Geometry(
            lanes, machine.registers, (machine.registers - 1) // (TALL + 1), 96 * 1024 if lanes == 16 else 48 * 1024
        )

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def widest(self) -> int:
        """The vectors of the widest tile. Where registers are few, a short tile is wider than a tall one."""
        return max(3, self.vectors)

    @property
    def few(self) -> int:
        """Up to this many columns leave so many lanes empty that dot products are faster."""
        return self.lanes * 3 // 4

    @property
    def channel_span(self) -> int:
        """The channels whose filters Winograd's algorithm transforms at a time."""
        return 64 if self.panel <= 16 else 32

    @property
    def tile_queries(self) -> int:
        """The most queries whose sums with four keys fit in the registers."""
        return 4 if self.vectors > 2 else 3

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """Each (rows, vectors) that is compiled."""
        tall = [(TALL, vectors) for vectors in range(1, self.vectors + 1)]
        return tall + [(SHORT, vectors) for vectors in range(1, self.widest + 1)]
