"""The numbers by which this target chooses between ways that are all right. They are those of an H100.

`python -m benchmarks.tuning --device cuda` measures them again, so read each where it is used, as `tuning.NAME`.
"""

# What the scheduler is told, as `Traits` explains it

ROWS_PER_MULTIPROCESSOR = 4
COLUMNS_PER_MULTIPROCESSOR = 512
CARRIED_BLOCKS_PER_MULTIPROCESSOR = 4
LEAST_BLOCK = 8192
WORK_PER_BYTE = 8.0
LAUNCH_BYTES = 1 << 22
SHORTEST_STRETCH = 128
JOINED_POINTS = 1 << 15
CARRIED_IN_REGISTERS = 1024

# Filling the chip

PROGRAMS_PER_MULTIPROCESSOR = 2
"""One wave."""
BUSY_WAVES = 4
BUSY_COLUMN_WAVES = 8
"""From so many waves on, throughput counts and not one program's latency: for rows, and for columns."""
SMALLEST_BLOCK = 128
SMALLEST_DYNAMIC_BLOCK = 1024
"""The fewest elements to a program. With dynamic sizes, later calls may be far larger."""
FEWEST_BYTES = 2048
CROWDED_WAVES = 16
"""So many waves of programs that move no more than this are bound by how fast the GPU can start them."""
FEWEST_FOR_VECTORS = 1 << 16
"""A smaller kernel gets no variant that assumes alignment."""
MOST_POINTS_TO_ADMIT = 1 << 17
"""Beside a larger kernel, the next one's programs would crowd onto the first multiprocessors to come free."""
MOST_BATCHED_WORDS = 112
"""Every thread reads the whole table of runs, so a longer one costs more than the launches that it saves."""

# Pointwise kernels

BATCHED_BLOCK = 1024
"""Each program of a batch first searches the table of runs, so it takes this many elements."""
FEW_ARRAYS = 3
"""With up to so many, a thread takes two vectors of each."""
NARROWEST_PEELED = 128
"""A narrower tile loses more to its unaligned ends than it gains from vectors."""
HEAVY_GATHER_BLOCK = 512
GATHER_BLOCK = 1024
FLAT_GATHER_BLOCK = 2048
FEW_GATHERS = 2
"""A gather's elements to a program: with more loads than these, 8-byte streams or atomics; without; and on one axis."""
MANY_GATHERS = 7
"""With so many scattered accesses, a thread takes half as many elements."""
MANY_WINDOW_LOADS = 20
"""From so many on, a kernel is bound by issuing its loads, and not by memory."""
MOST_UNROLLED_CHANNELS = 4
LEAST_SHARED_WORK = 0.3
FEWEST_TO_UNROLL = 1 << 21
"""A thread takes up to so many channels of a pixel, if they share this part of the work, and the points are so many."""
LONGEST_SHARED_TABLE = 4096
"""More positions than these may lie anywhere in a plane, and several planes would push each other out of the cache."""
TRANSPOSED_BLOCK = 1024
"""It doubles for each side that is whole vectors."""
TRANSPOSED_SIDE = 32
"""A shorter side is flattened with the axis that continues it."""
LONG_ROW = 1024
"""A shorter row is flattened with its neighbours, unless it fills a tile. A transposed plane needs a quarter of it."""
INTERLEAVED = 4
"""An axis of up to this many, such as colours, is too short to transpose in tiles."""
UNKNOWN_EXTENT = 256
"""Tiles leave room for a dynamic size to grow to this."""

# Reductions along rows

LONGEST_HELD_ROW = 16384
MOST_HELD_VALUES = 49152
"""A row stays in registers up to this length, and this many values in all."""
LONGEST_SHARED_ROW = 256
"""Several rows of up to this length go to one program."""
LONGEST_SHARED_CARRIED_ROW = 1024
"""The same where columns are carried, and the rows are whole vectors."""
SHORT_ROW = 384
MOST_EQUAL_PIECES = 5
"""A row this short is cut into equal pieces, so that few threads share it."""
SHORTEST_PEELED = 96
"""A shorter row that is unaligned is loaded element by element."""
LONG_HELD_ROW = 4096
"""From here on, a row with several reductions gets fewer warps, since each reduction makes them all wait."""
NARROWEST_LOOP = 256
WIDEST_LOOP = 4096
"""Elements in a turn of a loop over a long row. The widest is halved where many values are alive."""
MOST_ROWS_SHARING_LOADS = 16
"""A loop that streams nothing from memory takes up to so many rows at a time."""

# Reductions down columns

SHORT_COLUMN = 32
THREAD_TO_A_ROW_WAVES = 256
MOST_UNROLLED_NODES = 1000
"""With this many rows for each program of a wave, a thread takes a whole short column, written out if it is small."""
SHORT_NARROW_COLUMN = 64
"""A thread also sums a whole column of this length if its elements have up to 16 bits: sharing would take longer."""
COLUMN_TILE_ROWS = 64
COLUMN_TILE_VECTORS = 256
"""The shape of a tile of long columns."""
FEWEST_TO_SHARE = 1 << 17
"""A kernel of fewer elements is over before warps could meet, so a small tile gets one warp."""
COLUMN_TURNS_AHEAD = 4
CARRIED_TURNS_AHEAD = 2
SPARE_SHARED_BYTES = 48 << 10
"""The loads of so many later turns wait in up to this much shared memory."""

# Products

MOST_DIRECT_PRODUCTS = 256
"""A convolution with up to so many for each pixel is a plain sum: cuDNN would pad its channels many times over."""
NARROWEST_PADDED = 64
LEAST_PADDED_WORK = 1 << 28
"""Rows that are not whole vectors make a matmul about six times slower. From these sizes on, that outweighs copies."""
SMALLEST_WEIGHT = 1 << 14
SHALLOWEST = 64
"""A smaller product of few rows is left to the library."""
MOST_ROWS_TO_UNPACK = 128
"""Beyond these, it is quicker to store a computed weight once and to call the library."""
LONG_RUN = 32
"""From here on, a thread spends more on reading the input than on reading two columns of the weight."""
MOST_UNROLLED_WEIGHTS = 64
"""In one turn of a thread's loop: beyond it, registers run out."""
MOST_UNROLLED_TURNS = 4
"""More turns than these stay a loop."""
WARPS_TO_FILL = 24
"""For each multiprocessor: enough loads are then in flight to keep memory busy."""
SHORTEST_SPLIT_DEPTH = 512
"""Of a depth that is shared among programs."""

# Attention

FEW_QUERIES = 64
"""Up to this many, in all the heads that share their keys, only memory bounds attention. Also a small tile's rows."""
KEY_BLOCK_BYTES = 1 << 14
"""Of the keys that such a kernel takes in a turn."""
SPLITS_PER_MULTIPROCESSOR = 2
MOST_KEY_SPLITS = 64
SHORTEST_KEY_SPLIT = 512
"""Keys are shared among programs until the chip is this full, within these bounds."""
CACHED_BYTES = 1 << 25
"""So much of the keys and values stays in the second cache."""
TOO_MANY_TO_STORE = 1 << 29
"""Where the library's matmuls are faster, as on a card before Ampere, scores are fused only from this many on."""
WIDEST_FLOAT32_HEAD = 96
WIDEST_TRAINED_FLOAT32_HEAD = 32
"""They are faster for longer heads of float32, whose three products in TF32 run out of registers."""
