"""What the routines are told about a product. A stride counts the elements of the pointer that it goes with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from stridewise_codegen_numba.vectors.annotations import UNSET, Bytes, Floats, Record, Words

Generated: TypeAlias = Callable[[int, int, Words], None]
"""The `launch` of a generated kernel over a `Window`."""
Copy: TypeAlias = Callable[[Floats, int, Bytes, int, int, int, int], None]


@dataclass(kw_only=True)
class Block(Record):
    """What the register kernels work on: `sums (+)= left @ panels`.

    They may write whole tiles and vectors beyond the last row and column. For integers, each float stands for a cell
    of as many bits: see `cells.py`.
    """

    sums: Floats = UNSET
    sums_stride: int = 0
    left: Bytes = UNSET
    left_stride: int = 0
    panels: Floats = UNSET
    panel_width: int = 0
    panel_stride: int = 0
    depth_stride: int = 0
    rows: int = 0
    columns: int = 0
    depth: int = 0
    first_row: int = 0
    first_column: int = 0
    """What lies above or to the left is done already. The column is the first of a panel."""
    accumulate: bool = False
    results: Bytes = UNSET
    results_stride: int = 0
    others: Bytes = UNSET
    others_stride: int = 0
    """Each tile prefetches its own place in these matrices, up to the first whose stride is 0."""
    ahead: Bytes = UNSET
    """While tiles compute, they prefetch runs of memory: this far, and `ahead_pace` more at each turn."""
    ahead_end: Bytes = UNSET
    ahead_run: int = 0
    ahead_stride: int = 0
    ahead_pace: int = 0


@dataclass(kw_only=True)
class Unpacked(Record):
    """Operands of float32 that a `Block` has room for, but has not been given yet. Each row is a step of the depth."""

    multiply: Callable[[Block], None]
    copy: Copy
    copies_left: bool = False
    left: Bytes = UNSET
    left_stride: int = 0
    copies_right: bool = False
    right: Bytes = UNSET
    right_stride: int = 0


@dataclass(kw_only=True)
class Patches(Record):
    """A left operand that is read in place, in pieces. Its rows all have the same segments of the depth."""

    rows: Words
    """Two words for each row: how many bytes it lies from the block's `left`, and its row in the sums."""
    segments: Words
    """Three words for each segment: its bytes from the start of a row, its first row in the panels, and its depth."""
    step: int
    """The bytes from one element of a segment to the next."""
    row_count: int = 0
    segment_count: int = 0


@dataclass(kw_only=True)
class Operand(Record):
    """A batch of matrices of any dtype."""

    address: Bytes
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    element_size: int
    copy: Copy = UNSET
    pack: Callable[[Block, Bytes, int, int], None] = UNSET
    """The routines of `packing.py` for its dtype."""
    compute: Generated | None = None
    """The packer of an operand that is not in memory. The address and the strides then only say what to prefetch."""
    computes_transposed: bool = False
    """The packer of a right operand writes a row for each column."""


@dataclass(kw_only=True)
class Window(Record):
    """The part of a matrix that a generated kernel is called for, and the scratch memory that holds it."""

    values: Floats
    stride: int
    batch: int
    head: int
    first_row: int
    rows: int
    first_column: int
    columns: int


@dataclass(kw_only=True)
class Scratch(Record):
    """Memory that outlives a launch, and grows when more is reserved. Sizes count floats."""

    allocation: Bytes
    start: Floats
    capacity: int
    reserved: int


@dataclass(kw_only=True)
class Worker(Record):
    """What one thread has to itself."""

    arguments: Words
    """Those of the generated kernels, with the `window` among them."""
    window: Window
    epilogue: Generated
    faults: Words
    scratch: Scratch
    spare_scratch: Scratch = UNSET
    held_batch: int = 0
    held_first: int = 0
    held_count: int = 0
    """Which part of an operand is still packed at the start of the scratch memory. None is, if the count is 0."""


Work: TypeAlias = Callable[[Any, Worker, int, int], None]
"""Does a range of the units of work that a record describes."""


@dataclass(kw_only=True)
class Launch(Record):
    """What every product has: its threads, and its generated kernels with their arguments."""

    pool: int
    threads: int
    faults: Words
    share: Callable[[Launch, int, int, Work, Any], None]
    epilogue: Generated
    arguments: Words
    argument_count: int
    window_offset: int


@dataclass(kw_only=True)
class Side(Record):
    """A convolution along its height or its width. Strides in memory count bytes."""

    size: int
    """Of the left operand."""
    places: int
    """Of the result, or for a weight's gradient of the right operand."""
    taps: int
    stride: int
    padding: int
    dilation: int
    pixel_stride: int
    right_stride: int
    """From tap to tap of a weight, or from place to place of a gradient."""
    phases: int = 1
    """A transposed convolution uses the same taps only at every so many places."""
    tap_period: int = 1
    """It uses only every so many taps at one place."""
    tap_shift: int = 0
    """How many pixels lie between two taps that one place uses."""
    spans: Words = UNSET
    span_count: int = 0


@dataclass(kw_only=True)
class Convolution(Record):
    """What makes a matmul one of pixels by filters. Its depth runs over bands of channels, taps, and a band."""

    down: Side
    across: Side
    image_stride: int
    right_stride: int
    """From channel to channel of a weight, or from image to image of a gradient."""
    band: int = 0
    is_transposed: bool = False
    is_depthwise: bool = False
    """Each column has a left operand of its own, which follows that of the one before in memory."""
    multiply: Callable[[Block, Patches], None] = UNSET


@dataclass(kw_only=True)
class MatmulRoutines(Record):
    multiply: Callable[[Block], None]
    dots: Callable[[Block], None]
    copy_floats: Copy
    pack_and_multiply: Callable[[Block, Unpacked], None] | None = None
    multiply_patches: Callable[[Matmul, Block, int, int, Floats], None] | None = None
    gather_panels: Callable[[Matmul, Block, Bytes, int, Floats], None] | None = None
    """These stand in for `multiply` and for `right.pack`, if the operands are not matrices."""


@dataclass(kw_only=True)
class Matmul(Record):
    """`left[rows, depth] @ right[depth, columns]`. Elements of `left` are broadcast, and `right` fills the lanes."""

    launch: Launch
    routines: MatmulRoutines
    left: Operand
    right: Operand
    batches: int
    rows: int
    columns: int
    depth: int
    depth_unit: int
    """Blocks of the depth are multiples of this."""
    transposed: bool
    """The epilogue takes the transpose of this product."""
    prepacked: bool
    """`right` is in panels already."""
    result: Operand | None = None
    other: Operand | None = None
    """Where the epilogue will write, and a second matrix that it reads or writes: rows of float32 to prefetch."""
    rows_per_head: int = 0
    """Unless it is 0, the epilogue takes so many rows as one head: an image, if those are not one run of rows."""
    convolution: Convolution = UNSET


@dataclass(kw_only=True)
class WeightGradient(Record):
    """A matmul of channels by filters for each tap. A unit is a block of a group's channels by one of its filters."""

    problem: Matmul
    channel_span: int
    channel_blocks: int
    column_span: int
    column_blocks: int
    units: int
    unit_floats: int
    is_by_tap: bool
    """The epilogue's columns run over the taps and then the channels, and not the other way round."""
    parts: int
    """Of the depth."""
    partial_sums: Floats = UNSET


@dataclass(kw_only=True)
class Scoring(Record):
    """How dots become scores, for the keys with `low <= key - query <= high`. The others are hidden."""

    low: int
    high: int
    score: Generated | None = None
    scale: float
    """It comes after that kernel."""
    counts: Operand = UNSET
    entries: Operand = UNSET
    slots: int = 0
    """If there are any: this holds only for the blocks of keys that are listed, in a row for each block of queries."""


@dataclass(kw_only=True)
class Attention(Record):
    launch: Launch
    query: Operand
    key: Operand
    value: Operand
    sequences: int
    heads: int
    heads_per_key: int
    queries: int
    keys: int
    key_size: int
    value_size: int
    block_queries: int
    block_keys: int = 0
    scoring: Scoring
    other: Scoring | None = None
    """For a second list of blocks. With no lists, for all keys, if some query has no score above `floor`."""
    floor: float = 0.0
    mask: Operand | None = None
    """Added to the scores."""
    reweigh: Generated | None = None
    """Changes the weights once they have been added up, as dropout does."""


@dataclass(kw_only=True)
class Dot(Record):
    query: Operand
    key: Operand
    size: int


@dataclass(kw_only=True)
class Mix(Record):
    """The terms in a plane, times the rows of an operand."""

    operand: Operand
    size: int
    plane: int
    epilogue: Generated


@dataclass(kw_only=True)
class AttentionBackward(Record):
    launch: Launch
    multiply: Callable[[Block], None]
    copy_floats: Copy
    pack_and_multiply: Callable[[Block, Unpacked], None]
    sequences: int
    groups: int
    members: int
    queries: int
    keys: int
    widest: int
    parts: int
    """Sequences that are this far apart add to the same sums, so one thread takes them all."""
    may_sweep_twice: bool
    low: int
    high: int
    shifts: Operand | None = None
    floor: float = 0.0
    """The band is as in `Scoring`, unless one of these is not above the floor."""
    dot: Dot
    second_dot: Dot | None = None
    row_sums: Generated | None = None
    column_sums: Generated | None = None
    terms: Generated = UNSET
    """These read a tile of each dot from a plane. The last overwrites the planes with the terms of the mixes."""
    over_keys: Mix | None = None
    over_queries: Mix | None = None
    also_over_queries: Mix | None = None
