"""The stored files, and what they compute. Every release must load those of every version."""

from pathlib import Path

import ml_dtypes
import numpy as np

FOLDER = Path(__file__).parent / "files"
SCORER, COUNTER, HALVER = (FOLDER / f"{name}-1.stridewise" for name in ("scorer", "counter", "halver"))
SCALE = np.array(2.0**15, ml_dtypes.bfloat16)
_TABLE = np.arange(20 * 48.0).reshape(20, 48) % 7 - 3
_WEIGHT = np.arange(40 * 48.0).reshape(40, 48) % 5 - 2


def some_ids(*shape):
    return np.random.default_rng(shape).integers(20, size=shape)


def check_scorer(run, ids):
    found, scores = run(ids, SCALE), (_TABLE @ _WEIGHT.T)[ids]
    np.testing.assert_array_equal(found["scores"], scores.astype(np.float32), strict=True)
    np.testing.assert_allclose(found["wave"], np.sin(scores.max(2) * 2.0**15), atol=1e-6)
    assert found["count"] == ids.shape[1]
