# ruff: noqa: F403
from math import inf, nan  # noqa: F401

from stridewise_codegen_numba.vectors.arithmetic import *
from stridewise_codegen_numba.vectors.calls import *
from stridewise_codegen_numba.vectors.division import *
from stridewise_codegen_numba.vectors.elementary import *
from stridewise_codegen_numba.vectors.lanes import *
from stridewise_codegen_numba.vectors.memory import *
from stridewise_codegen_numba.vectors.values import *
