"""The intermediate representation of stridewise: indices, expressions, kernels and programs."""

from .attention import Attention
from .control import Branch, Control, ForEach, Invoke, While
from .dtypes import DType
from .expr import (
    AnchorValue,
    Apply,
    Const,
    Contraction,
    Expr,
    IndexValue,
    Listed,
    Load,
    NonNegative,
    Reduce,
    Require,
    Scalar,
    Scan,
    Weight,
    apply,
    const,
    load,
    nonnegative,
    where,
)
from .float8 import without_float8
from .index import (
    Axis,
    FloorDiv,
    Index,
    Indirect,
    Max,
    Min,
    Mod,
    Sum,
    Symbol,
    Symbolic,
    hint,
    is_nonnegative,
    larger,
    product,
    smaller,
    terms,
    total,
    value_range,
)
from .interpreter import InterpreterTarget, interpret
from .kernel import (
    Anchor,
    Convolution,
    Kernel,
    Matmul,
    Store,
    Sweep,
    Tile,
    as_sums,
    rewrite_stores,
    roots_of,
    sweeps,
)
from .memory import Buffer, Handle, Pointer, View
from .node import Node, rewrite, substitute, walk
from .ops import Fault, Op, convert
from .program import Assert, Attend, Bind, Call, CompileError, Compute, Free, Launch, Product, Program, Sort
from .shapes import Blocked, axes_for, ceil_div, flatten, int64_terms, positions, stride_along, unflatten, volume
from .target import Launcher, Placement, Target, TargetFactory, Traits
from .unrolling import folded, unrolled_and_jammed, unrolled_stores, unrolled_terms
from .verifier import verify

# isort: split
# The sibling packages share these too. They may change in any minor version.
from .attention import NO_BAND as NO_BAND
from .attention import Band as Band
from .attention import block_lists as block_lists
from .attention import has_dot as has_dot
from .control import bodies_in as bodies_in
from .counting import multiply_adds as multiply_adds
from .expr import FALSE as FALSE
from .expr import TRUE as TRUE
from .expr import all_of as all_of
from .expr import index_value as index_value
from .expr import masked as masked
from .expr import rebound as rebound
from .expr import require as require
from .expr import within as within
from .formula import Formula as Formula
from .formula import HostOp as HostOp
from .formula import as_formula as as_formula
from .index import exact_quotient as exact_quotient
from .index import size_bound as size_bound
from .memory import is_dense as is_dense
from .printer import format_polynomial as format_polynomial
from .printer import python_arithmetic as python_arithmetic
from .program import Arena as Arena
from .program import Origin as Origin
from .program import Routine as Routine
from .program import Step as Step
from .program import Variable as Variable
from .program import blaming as blaming
from .program import leaves as leaves
from .program import map_leaves as map_leaves
from .program import variables as variables
from .shapes import as_affine as as_affine
from .shapes import dense_strides as dense_strides
from .shapes import stride_order as stride_order
from .specialising import with_sizes as with_sizes
from .target import Attending as Attending
from .target import Chaining as Chaining
from .target import Exporting as Exporting
from .target import Image as Image
from .target import Linking as Linking
from .target import Preparing as Preparing
from .target import Sorting as Sorting
from .target import Wiring as Wiring
from .threads import map_on_threads as map_on_threads
from .threads import progress_listener as progress_listener
from .verifier import attention_problems as attention_problems

__all__ = [
    "Anchor",
    "AnchorValue",
    "Apply",
    "Assert",
    "Attend",
    "Attention",
    "Axis",
    "Bind",
    "Blocked",
    "Branch",
    "Buffer",
    "Call",
    "CompileError",
    "Compute",
    "Const",
    "Contraction",
    "Control",
    "Convolution",
    "DType",
    "Expr",
    "Fault",
    "FloorDiv",
    "ForEach",
    "Free",
    "Handle",
    "Index",
    "IndexValue",
    "Indirect",
    "InterpreterTarget",
    "Invoke",
    "Kernel",
    "Launch",
    "Launcher",
    "Listed",
    "Load",
    "Matmul",
    "Max",
    "Min",
    "Mod",
    "Node",
    "NonNegative",
    "Op",
    "Placement",
    "Pointer",
    "Product",
    "Program",
    "Reduce",
    "Require",
    "Scalar",
    "Scan",
    "Sort",
    "Store",
    "Sum",
    "Sweep",
    "Symbol",
    "Symbolic",
    "Target",
    "TargetFactory",
    "Tile",
    "Traits",
    "View",
    "Weight",
    "While",
    "apply",
    "as_sums",
    "axes_for",
    "ceil_div",
    "const",
    "convert",
    "flatten",
    "folded",
    "hint",
    "int64_terms",
    "interpret",
    "is_nonnegative",
    "larger",
    "load",
    "nonnegative",
    "positions",
    "product",
    "rewrite",
    "rewrite_stores",
    "roots_of",
    "smaller",
    "stride_along",
    "substitute",
    "sweeps",
    "terms",
    "total",
    "unflatten",
    "unrolled_and_jammed",
    "unrolled_stores",
    "unrolled_terms",
    "value_range",
    "verify",
    "volume",
    "walk",
    "where",
    "without_float8",
]
