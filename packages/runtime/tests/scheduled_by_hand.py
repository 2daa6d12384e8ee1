"""Small scheduled programs, written without a scheduler."""

from stridewise_ir import Axis, Buffer, DType, InterpreterTarget, Kernel, Launch, Pointer, Store, Symbol, View, load
from stridewise_runtime import build
from stridewise_runtime import load as load_artefact


def vector(name, size=8, dtype=DType.FLOAT32, device="cpu"):
    return Buffer(name, dtype, (size,), (1,), device)


def launch(function, result, *operands, name="kernel", origins=()):
    """`result[i] = function(*(operand[i] ...))`, on buffers or views of one dimension."""
    views = [x if isinstance(x, View) else x.whole for x in (*operands, result)]
    [size] = views[-1].shape
    pointers = tuple(Pointer(n, view.dtype) for n, view in enumerate(views))
    i, numbers = Axis(0, size), (size,) if isinstance(size, Symbol) else ()
    at = [(i * view.strides[0],) for view in views]
    store = Store(pointers[-1], at[-1], function(*map(load, pointers[:-1], at)))
    kernel = Kernel((i,), (), (store,), pointers, numbers, name=name)
    *reads, written = (view.buffer for view in views)
    return Launch(kernel, written.device, ((*views, *numbers),), tuple(reads), (written,), origins=origins)


class CountingTarget(InterpreterTarget):
    """The interpreter, with chains, and with a record of what it was asked."""

    def __init__(self):
        self.batches, self.chains = [], []

    def compile(self, kernels):
        self.batches.append(len(kernels))
        return super().compile(kernels)

    def chain(self, codes, wiring):
        self.chains.append(len(codes))

        def run(context, *frame):
            for code, wires in zip(codes, wiring):
                if faults := self.load(code)(context, *(n if at is None else frame[at] + n for at, n in wires)):
                    return faults
            return 0

        return run


def function_of(program, target=None, **facts):
    targets = {"cpu": target or InterpreterTarget()}
    run = load_artefact(build(program, targets, **facts), targets)
    return lambda *inputs: run(list(inputs))
