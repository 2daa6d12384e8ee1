from against_eager import check, verified  # noqa: F401
from starting import start  # noqa: F401
