"""The numbers by which this target chooses between ways that are all right.

`python -m benchmarks.tuning` measures them again, so read each where it is used, as `tuning.NAME`.
Work is counted in vector instructions, roughly.
"""

# What the scheduler is told

ROWS_PER_CORE = 2
COLUMNS_PER_CORE = 512
"""A reduction with fewer is cut into blocks."""
CACHED_ARENA_BYTES = 1 << 24
"""An arena of up to this size stays in the cores' caches from call to call."""

# Threads

THREAD_WORK = 24_000
"""Less than this is done sooner than another thread can be woken."""
TASK_WORK = 3_000
"""Enough to hide what starting a task costs."""
STREAMED_TASKS = 32
"""A task that writes past the caches ends with a fence, so it is this many times longer."""
FEW_ROWS_THREAD_WORK = 1 << 16
DIRECT_THREAD_WORK = 1 << 17
"""The multiply-adds that are worth a thread, for a matmul of few rows and for a direct convolution."""

# Vectors

LEAST_UNROLLED_WORK = 500
"""A kernel that does less takes one register a step."""
LIGHT_STEP = 60
HEAVY_STEP = 240
"""A step takes four registers up to the first amount of work, two up to the second, and then one."""
FEWEST_UNROLLED_POSITIONS = 4096
MOST_UNROLLED_NODES = 600
"""A short axis is written out where the kernel is large enough to gain, and its code stays small."""
STENCIL_LOADS = 3
"""So many masked accesses make a stencil, and so many loads that rows have in common are worth sharing."""
MOST_JAMMED = 8
"""The most rows that are computed together, to share such loads or gathered positions."""
SHORT_STENCIL_LINE = 32
"""A line this short is not cut into edges and an interior."""
MOST_SCALAR_EDGES = 8
"""So many elements at the edges of a line are written out one by one."""
LONGEST_WHOLE_ROW = 32
"""A row this short is not ended where its mask ends: it gains more from having a lane of its own."""
SHORTEST_LANE_ROW = 8
LANE_ROW_LIMIT = 32
"""From the first length to below the second, rows with several reductions are transposed, to take a lane each."""
WORTH_KEEPING = 8
KEPT_BYTES = 1 << 16
"""A value that costs this much is kept for a row's next sweep, in up to so much of the stack."""

# What an access costs, in instructions

TRANSPOSED_COST = 12.0
INTERLEAVED_COST = 5.0
"""For a vector that goes through a tile, and for one that is shuffled among others."""
GATHERED_COST = 2.0
SCATTERED_COST = 2.5
COMBINED_COST = 5.0
"""For each lane that is loaded, stored or added to memory on its own."""
NEAR_COST = 2.5
FAR_FACTOR = 1.5
"""For a lane that is loaded less than a line from its neighbour, and the factor for any other fixed stride."""
CONFLICT_COST = 20.0
"""For a lane of a scatter whose lanes evict each other."""

# Caches

CACHED_BYTES = 1 << 19
"""An operand smaller than this is likely to be in the core's own caches."""
UNCACHED_BYTES = 1 << 24
SHORTEST_STREAM = 1024
"""An operand this large is likely to be in no cache, so rows of this length are written past them, if the kernel
moves as much again."""
PREFETCH_BYTES = 2048
LONGEST_PREFETCHED_ROW = 1 << 18
"""How far ahead a loop fetches, and the bytes of a row up to which it fetches the next one."""
TILE_SIDE = 32
LONGEST_WHOLE_SIDE = 96
LONGEST_TRANSPOSED_ROW = 1024
"""Of a tile that is transposed on the stack: its usual side, the longest axis taken whole, and the longest row."""
SQUARE_TILE_BYTES = 1 << 23
"""An operand this large is transposed in square tiles, which can fetch ahead in both directions."""
LONGEST_UNBANDED = 32
WIDEST_BAND = 1024
BAND_STREAMS = 8
"""Longer columns are reduced in bands of up to this width, reading that many rows of memory at a time."""

# Matmuls of few rows

FEW_ROWS = 32
"""Up to these, weights are unpacked in registers and read once."""
MOST_UNTILED = 12
"""With more rows than these, the register tiles for many are full."""
MOST_UNTILED_WIDE = 16
"""The same with 32 registers."""
SHORTEST_DEPTH = 16
LEAST_MATMUL_WORK = 1024
"""A shallower matmul, or one of no more multiply-adds, is placed as if it had many rows."""
SHORTEST_PLAIN_DEPTH = 64
FEWEST_PLAIN_WEIGHTS = 1 << 14
"""Weights that need no unpacking repay code of their own only from these sizes on: the other routines are shared."""
LONG_STREAM = 1 << 20
"""With 32 registers, so many such weights are read once for up to `FEW_ROWS`."""
MOST_UNROLLED_MULTIPLIES = 64
"""In a loop's body."""
FACTOR_VECTORS = 512
"""So many vectors of the small operand stay in the first cache while the weights pass."""
SHORTEST_DOT = 4096
SHORTEST_SPAN = 128
"""To occupy the cores, the depth is split no finer than this: with vectors along it, and across it."""
MOST_SPLITS = 32
SHORTEST_RUN_BYTES = 2048
"""Of a row of weights that one task reads."""
WEIGHT_PREFETCH_BYTES = 1024
"""How far ahead weights are fetched."""

# Matmuls of many rows, and attention

LIBRARY_AT_PEAK = 384
"""With every size at least this, a library that is tuned for the processor runs near its peak."""
LONGEST_SUMMED_DEPTH = 4
LARGEST_SUMMED = 1024
FEWEST_SUMMED_BATCHES = 64
"""A product this shallow, or so many that are this small, run as sums that fuse with their neighbours."""
COPY_CYCLES = 0.15
TRANSPOSE_CYCLES = 0.3
"""To pack an element, where a cycle does two vectors of multiply-adds."""
SCORES_BEYOND_CACHES = 1 << 25
"""Storing so many scores costs more than widening 16-bit floats does."""
SUMS_PER_CORE = 1 << 15
"""A result this large is shared out as it is, however deep the product."""
DEEP_RATIO = 16
NARROWEST_SIDE = 16
SHORTEST_PART = 512
"""Threads share out a depth of so many times the longer side, if both sides and the parts are this long."""

# Convolutions

FEW_FILTERS = 4
"""So few filters or channels leave most of a register tile empty."""
MOST_SUMMED_TAPS = 9
"""A convolution with one channel to a group, and up to so many taps, runs as a plain sum. Above, it is direct."""
NARROWEST_GROUP = 24
"""Narrower groups use little of each line of the cache that they load."""
SHALLOW_DEPTH = 64
"""Loads bound a tile of one vector. Beyond this depth, fusion does not make up for what it loses to the library."""
RAGGED_LINE = 8
"""A 1-d convolution goes to the library if more than one in so many of its places lies near a border."""
SHORTEST_PADDED_WINDOW = 32
"""From this length on it is generated all the same, on a padded copy."""
MOST_PHASES = 16
"""With a longer stride, too few neighbouring places of a transposed convolution use the same taps."""
MOST_DIRECT_WEIGHTS = 1 << 15
LONGEST_DIRECT_LINE = 7
MOST_KINDS_OF_TILES = 4
"""A frozen convolution gets code of its own while its weights stay in a cache, and that code stays small."""
FEWEST_WINOGRAD_CHANNELS = 32
WINOGRAD_FILTER_TILES = 6
"""Winograd's transforms need this many channels and filters to pay. That of a filter takes as long as so many tiles."""
