"""The register tiles of a direct convolution: one that is compiled for its sizes, with its epilogue in its loops."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from stridewise_codegen_numba.products.geometry import SHORT, TALL, Geometry
from stridewise_codegen_numba.products.sides import even_span

Uses: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a place in a tile and a tap along the line."""


@dataclass(frozen=True)
class Line:
    """A convolution along the last side of its image."""

    pixels: int
    places: int
    taps: int
    stride: int
    padding: int
    dilation: int

    def pixel(self, place: int, tap: int) -> int:
        return place * self.stride + tap * self.dilation - self.padding

    def kinds_of_tiles(self, length: int) -> list[tuple[Uses, int]]:
        """For each run of tiles in which the same taps meet the image: those, and where its last tile starts."""

        def uses(first: int) -> Uses:
            pairs = ((place, tap) for place in range(min(length, self.places - first)) for tap in range(self.taps))
            return tuple((place, tap) for place, tap in pairs if 0 <= self.pixel(first + place, tap) < self.pixels)

        # Between the borders all are alike, so one at each end of that stretch stands for it.
        inside = min(self.places, (self.pixels - 1 - self.pixel(0, self.taps - 1)) // self.stride + 1)
        firsts, left = range(0, self.places, length), self.padding // (self.stride * length) + 2
        sampled = *firsts[:left], *firsts[max(left, inside // length - 1) :]
        return [(kind, max(alike)) for kind, alike in groupby(sampled, uses)]


@dataclass(frozen=True)
class Columns:
    """`count` tiles side by side from the filter `first` on, each of `filters` filters by `places` places."""

    first: int
    count: int
    filters: int
    places: int


@dataclass(frozen=True)
class TileShape:
    """All that the code of a tile depends on. Strides count floats."""

    line: Line
    places: int
    filters: int
    channels: int
    """0 if each filter has a channel of its own."""
    line_stride: int
    """From one tap to the one below it."""
    pixel_stride: int
    channel_stride: int
    panel_stride: int


def whole_places(line: Line) -> int:
    """For a tile of one vector: as many as keep the multipliers busy and leave none over in a line, or 0."""
    return next((n for n in (8, 7, 6, 5) if line.places % n == 0), 0)


def _depthwise_places(line: Line, geometry: Geometry) -> int:
    """Tiles that leave none over are best, unless that halves them. The weights of a line stay in registers too."""
    most = geometry.registers - line.taps - 2
    return next((n for n in range(most, most // 2, -1) if line.places % n == 0), even_span(line.places, most, 1))


def cut_filters(line: Line, filters: int, is_depthwise: bool, geometry: Geometry) -> list[Columns]:
    """Tiles that fill the registers, and then one of the filters that are left."""
    if is_depthwise:
        width, places = geometry.lanes, _depthwise_places(line, geometry)
    elif filters <= geometry.lanes and (places := whole_places(line)):
        width = geometry.lanes
    else:
        places = min(TALL, line.places)
        width = geometry.panel * max(1, SHORT // places)
    count, rest = divmod(filters, width)
    if not is_depthwise and count and places == TALL and 0 < rest <= geometry.lanes * geometry.widest - width:
        # One vector alone would wait for its loads.
        found = [Columns(0, count - 1, width, places), Columns((count - 1) * width, 1, width + rest, SHORT)]
    else:
        found = [Columns(0, count, width, places), Columns(count * width, 1, rest, places)]
    return [columns for columns in found if columns.count and columns.filters]


def strip_of(tiles: list[Columns]) -> int:
    """The fewest places that hold whole tiles of each kind."""
    return math.lcm(*(columns.places for columns in tiles))
