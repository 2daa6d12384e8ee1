"""Writes to inputs. They wait until everything else is done, so that every read sees the old values."""

from dataclasses import dataclass
from typing import Any

from stridewise_ir import Buffer, Handle, Origin, View

from .copies import copy_into, private_copy
from .draft import Draft
from .tensors import memory_of, owners


@dataclass(frozen=True)
class Update:
    target: View | Handle
    value: Any
    origins: tuple[Origin, ...]


def prepare_update(draft: Draft, target: View | Handle, value: Any) -> Update:
    """Put the new value in private memory, where no other update can reach it."""
    shared = not draft.inputs.isdisjoint(memory_of(value))
    if isinstance(value, Handle) and shared:
        copy = Handle(draft.name(f"{value.name}_copy"))
        draft.call("torch.clone", [value], copy, reason="kernels cannot address it")
        value = copy
    elif _is_generated(draft, target, value) and isinstance(target, View) and value.dtype is not target.dtype:
        name = draft.name(f"{value.buffer.name}_copy")
        converted = Buffer(name, target.dtype, target.shape, target.strides, target.buffer.device)
        value = copy_into(draft, converted.whole, value)
    elif isinstance(value, View) and (shared or value.buffer in draft.constants):
        value = private_copy(draft, value)
    return Update(target, value, draft.origins)


def apply_update(draft: Draft, update: Update) -> None:
    draft.origins = update.origins
    if isinstance(update.target, View) and _is_generated(draft, update.target, update.value):
        copy_into(draft, update.target, update.value)
    else:
        draft.call(
            "torch.ops.aten.copy_.default",
            (update.target, update.value),
            writes=owners(update.target),
            effect=True,
            reason="no one kernel can address both tensors",
        )


def _is_generated(draft: Draft, target: View | Handle, value: Any) -> bool:
    if not isinstance(target, View) or not isinstance(value, View):
        return False
    return target.buffer in draft.inputs and target.buffer.device == value.buffer.device
