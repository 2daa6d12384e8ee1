"""Why a program cannot be exported."""

from collections.abc import Iterable

from stridewise_ir import Buffer, Call, Control, DType, Routine, Step, While

_DRAWS_INTEGERS = "torch.ops.aten.randint.low"
_TORCHS_OWN = "torch.ops.aten.", "torch.ops.prims."
_MOST_LISTED = 10


class ExportError(ValueError):
    """The program does something that an exported model cannot."""


def check_calls(steps: Iterable[Step], has_torch: bool) -> None:
    """Refuse those that a loader could not make."""
    refused: dict[str, None] = {}
    for call in steps:
        if isinstance(call, Call) and not _can_be_made(call, has_torch):
            refused[f"\n  {call.origins[-1]}\n    {call.reason}"] = None
    if refused:
        lack = "with only torch's own operators, and these are not" if has_torch else "without torch, and these need it"
        more = f"\n  and {len(refused) - _MOST_LISTED} more" if len(refused) > _MOST_LISTED else ""
        raise ExportError(
            f"an exported model runs {lack}:{''.join([*refused][:_MOST_LISTED])}{more}"
            "\nWrite them with other operators, or give them a `stridewise.register_decomposition`."
        )


def _can_be_made(call: Call, has_torch: bool) -> bool:
    if isinstance(call, Control) or call.routine is Routine.SELECTION:
        return not (isinstance(call, While) and call.stacks)
    if has_torch:
        path = str(call.function)
        return path.startswith(_TORCHS_OWN) or (path.startswith("torch.") and not path.startswith("torch.ops."))
    return call.function == _DRAWS_INTEGERS and isinstance(call.results, Buffer) and call.results.dtype is DType.INT64
