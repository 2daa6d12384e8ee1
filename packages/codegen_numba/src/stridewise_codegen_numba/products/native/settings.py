"""What a routine is specialised for. `sources.py` gives the values, those of the processor from `Geometry`."""

from stridewise_codegen_numba.vectors.annotations import setting
from stridewise_codegen_numba.vectors.values import Element

LANES: int = setting()
PANEL: int = setting()
WIDEST_PANEL: int = setting()
FEW_COLUMNS: int = setting()
PANEL_FLOATS: int = setting()
CHANNEL_SPAN: int = setting()

ELEMENT: Element = setting()
"""Of the operand that the routine reads."""
ELEMENT_SIZE: int = setting()
IS_OFFSET: int = setting()
"""As in `Cells`."""
IS_DEPTHWISE: int = setting()
"""As in `Convolution`."""

TAPS: int = setting()
STRIDE: int = setting()
DILATION: int = setting()
PADDING: int = setting()
"""Of a depthwise convolution, along its lines."""
IS_TRANSPOSED: int = setting()
TILE_PLACES: int = setting()

KEY_SIZE: int = setting()
VALUE_SIZE: int = setting()
TILE_QUERIES: int = setting()
"""How many queries share one pass over a block of keys."""
