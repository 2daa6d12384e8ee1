"""What `torch.compile(...).aot_compile` asks of a compiled function."""

from typing import Any

import torch._functorch.config
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as _Bundled
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable


def is_compiling_ahead() -> bool:
    return bool(torch._functorch.config.bypass_autograd_cache_key)


def serialise(compiled: Any) -> bytes:
    """Of a function of AOTAutograd's."""
    return _Bundled.serialize_compile_artifacts(_Bundled(compiled))


def deserialise(data: bytes) -> Any:
    return _Bundled.deserialize_compile_artifacts(data).compiled_fn
