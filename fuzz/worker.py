"""What a worker process does with one seed."""

import faulthandler
import random
import warnings

AGREED, FAILED, IN_TORCH = "agreed with eager", "failed", "went wrong in torch's own tracing"
AS_TRACED = "agreed but for strides that torch traces wrongly"
PATIENCE_SECONDS = 600


def try_seed(seed: int, device: str, targets: list[str], shrinks: bool) -> tuple[str, str]:
    """A verdict, and a report if there is something to report."""
    # Imported here, so that the process that hands out the seeds starts at once.
    import torch

    from .lines import random_program
    from .trial import first_failure, reference_for, shrink

    faulthandler.enable()
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(2 + seed % 2)
    torch.backends.cudnn.allow_tf32 = False
    if "triton" in targets:
        from stridewise_codegen_triton import variants

        variants._FEWEST_FOR_VECTORS = 0 if seed % 3 else 1 << 16  # the fast variants, which small tensors would miss
    source = random.Random(seed)
    while not (reference := reference_for(random_program(source), device)):
        pass
    failure = first_failure(reference, targets)
    if failure is None:
        return AGREED, ""
    if failure.as_traced:
        return AS_TRACED, failure.message.partition("\n")[2]
    if failure.in_torch:
        return IN_TORCH, failure.message.partition("\n")[0]
    if shrinks:
        failure = shrink(failure, device)
    return FAILED, f"{failure.target}: {failure.message}\n\n{failure.program.script(device, failure.target)}"
