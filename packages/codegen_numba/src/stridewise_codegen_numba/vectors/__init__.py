"""The language of kernels: `from stridewise_codegen_numba.vectors import *` at the top of Numba source.

Data are vectors of any element type and any number of lanes; one lane is a scalar, and is broadcast. A vector
wider than the machine's is several registers, which is how a loop is unrolled. Python's operators work lane
by lane and never change the type: a literal or one of Numba's own numbers takes the type of its partner.
"""

from math import inf, nan

from stridewise_codegen_numba.vectors.arithmetic import (
    absolute,
    add,
    bitcast,
    cast,
    ceil,
    copysign,
    floor,
    fma,
    maximum,
    minimum,
    multiply,
    quotient,
    remainder,
    rint,
    rsqrt,
    shift_left,
    shift_right,
    sqrt,
    trunc,
    where,
)
from stridewise_codegen_numba.vectors.calls import call, parallel
from stridewise_codegen_numba.vectors.elementary import (
    atan2,
    cos,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    fmod,
    lgamma,
    log,
    log1p,
    log2,
    logaddexp,
    power,
    sin,
    tan,
    tanh,
)
from stridewise_codegen_numba.vectors.lanes import (
    any_lane,
    first_lanes,
    fold,
    full,
    iota,
    item,
    join,
    lane,
    part,
    scan,
    splat,
)
from stridewise_codegen_numba.vectors.memory import (
    address_of,
    atomic_add,
    atomic_or,
    gather,
    load,
    load_strided,
    pointer,
    prefetch,
    scatter,
    scratch,
    store,
    store_strided,
    transpose,
)
from stridewise_codegen_numba.vectors.values import (
    bfloat16,
    boolean,
    float16,
    float32,
    float64,
    int16,
    int32,
    int64,
    int8,
    uint16,
    uint32,
    uint64,
    uint8,
)

# fmt: off
__all__ = [
    "absolute", "add", "address_of", "any_lane", "atan2", "atomic_add", "atomic_or", "bfloat16",
    "bitcast", "boolean", "call", "cast", "ceil", "copysign", "cos", "erf", "erfc", "exp", "exp2",
    "expm1", "first_lanes", "float16", "float32", "float64", "floor", "fma", "fmod", "fold", "full",
    "gather", "inf", "int16", "int32", "int64", "int8", "iota", "item", "join", "lane", "lgamma", "load",
    "load_strided", "log", "log1p", "log2", "logaddexp", "maximum", "minimum", "multiply", "nan",
    "parallel", "part", "pointer", "power", "prefetch", "quotient", "remainder", "rint", "rsqrt", "scan",
    "scatter", "scratch", "shift_left", "shift_right", "sin", "splat", "sqrt", "store", "store_strided",
    "tan", "tanh", "transpose", "trunc", "uint16", "uint32", "uint64", "uint8", "where",
]
# fmt: on
