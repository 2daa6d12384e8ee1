"""Writes a scheduled program as Python."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stridewise_ir import (
    Assert,
    Bind,
    Branch,
    Buffer,
    Call,
    Control,
    ForEach,
    Free,
    Handle,
    Index,
    Kernel,
    Launch,
    Program,
    Step,
    Variable,
    View,
    While,
    leaves,
    variables,
)

from .artefact import Chain, KernelCode
from .memory import POOLED_BYTES, Layouts
from .printing import Names, ValuePrinter, as_keyword, as_tuple, places
from .support import device_number, torch_dtype

LOCALS = ("run", "setup", "args", "allocate", "draw", "faults", "returned", "_", "carried", "turns", "row")


class FunctionWriter:
    """The body of one host function. Buffers in an arena are addresses; a tensor is made only for who needs one."""

    def __init__(
        self, program: Program, names: Names, codes: Mapping[tuple[str, Kernel], bytes], gpu: str | None
    ) -> None:
        self._program, self._names, self._codes, self._gpu = program, names, codes, gpu
        self._lines: list[str] = []
        self._printer = ValuePrinter(names, self._lines.append)
        self._live: set[Variable] = {x for x in program.inputs if x is not None}
        self._planned = {b: at for arena in program.arenas.values() for b, at in arena.offsets.items()}
        self._arenas: dict[str, tuple[str, str]] = {}
        self._contexts: dict[str, str] = {}
        self._kept: dict[View, str] = {}
        self._kept_line = 0
        self._unchecked: list[Buffer] = []
        self._returned = set(variables(program.outputs))
        self._used = self._returned | {x for step in program.steps for x in step.uses}
        self._addressed = _addressed_buffers(program)

    def write(
        self, groups: Sequence[Sequence[Step]], unguarded: Collection[int] = (), padded: Collection[int] = ()
    ) -> list[str]:
        """A group is one step, or launches to chain and the frees among them. `padded` inputs own their gaps."""
        inputs = ["_" if x is None else self._names.of(x) for x in self._program.inputs]
        self._lines += [f"{as_tuple(inputs)} = args", "args.clear()"] if inputs else []
        doubtful = (self._program.inputs[at] for at in unguarded)
        self._unchecked += [x for x in doubtful if isinstance(x, Buffer) and x in self._used]
        self._require_memory()
        self._conform_results()
        self._lines += [f"{inputs[at]} = with_last_gap({inputs[at]})" for at in padded]
        last_use = {
            x.device: number
            for number, group in enumerate(groups)
            for step in group
            for x in (*step.uses, *step.defines)
            if isinstance(x, Buffer) and x in self._planned and x.device != "cpu"
        }
        for number, group in enumerate(groups):
            self._group(group)
            for device in (device for device, last in last_use.items() if last == number):
                self._lines.append(f"del {self._arena(device)[0]}")
        self._finish()
        return self._lines

    def _group(self, group: Sequence[Step]) -> None:
        launches = [step for step in group if isinstance(step, Launch)]
        match group[0]:
            case Launch():
                self._launch(launches)
            case Control() as control:
                self._control(control)
            case Call() as call:
                self._call(call)
            case Bind(variable, value):
                self._lines.append(f"{self._names.of(variable)} = {value.python(self._value)}")
                self._live.add(variable)
            case Assert() as assertion:
                self._assert(assertion)
            case Free():
                pass
            case step:
                raise ValueError(f"the program is not scheduled: it has a {type(step).__name__} step")
        self._conform_results()
        freed = [x for step in group if isinstance(step, Free) for x in step.values if x in self._live]
        if freed:
            self._live.difference_update(freed)
            self._lines.append(f"del {', '.join(map(self._names.of, freed))}")

    def _finish(self) -> None:
        views = [x for x in leaves(self._program.outputs) if isinstance(x, View) and x is not x.buffer.whole]
        named = {view: self._names.fresh("output") for view in dict.fromkeys(views)}
        for view, name in named.items():
            self._lines.append(f"{name} = {self._tensor(view)}")
        outputs = [named[x] if isinstance(x, View) and x in named else self._value(x) for x in self._program.outputs]
        if "cpu" in self._arenas:
            arena = self._arenas["cpu"][0]
            self._lines.append(f"give_back({arena})")
            if self._kept:
                layouts = Layouts(
                    [(torch_dtype(v.dtype), v.shape, v.strides, self._arena_offset(v)) for v in self._kept]
                )
                line = f"{as_tuple(self._kept.values())} = {arena}.views({self._names.bind('layouts', layouts)})"
                self._lines.insert(self._kept_line, line)
        self._lines.append(f"return [{', '.join(outputs)}]")

    # Memory

    def _require_memory(self) -> None:
        """A freed storage is at address 0, so only a tensor at a low address needs a closer look."""
        names = [self._names.of(x) for x in self._program.inputs if isinstance(x, Buffer) and x in self._addressed]
        if names:
            addresses = ", ".join(f"{name}.data_ptr()" for name in names)
            lowest = f"min({addresses})" if len(names) > 1 else addresses
            self._lines += [f"if {lowest} < 1 << 40:", f"    require_memory({', '.join(names)})"]

    def _arena(self, device: str) -> tuple[str, str]:
        """The names of a device's arena and of its address. It is taken at its first use."""
        if device not in self._arenas:
            arena, base = self._arenas[device] = self._names.fresh("arena"), self._names.fresh("base")
            size = self._printer.index(self._program.arenas[device].size)
            if device == "cpu":
                self._lines.append(f"{arena} = take_arena({size})")
                self._kept_line = len(self._lines)
            else:
                self._lines.append(f"{arena} = Arena({self._empty(f'({size},), (1,), torch.uint8', device)})")
            self._lines.append(f"{base} = {arena}.address")
        return self._arenas[device]

    def _arena_offset(self, view: View) -> Index:
        return self._planned[view.buffer] // view.dtype.itemsize + view.offset

    def _empty(self, layout: str, device: str) -> str:
        return f"empty_cuda({layout})" if device == self._gpu else f"empty_on({device!r}, {layout})"

    def _allocate(self, written: Collection[Buffer | Handle]) -> None:
        for buffer in written:
            if isinstance(buffer, Handle) or buffer in self._live or buffer in self._planned:
                continue
            layout = f"{self._layout(buffer.whole)}, torch.{buffer.dtype}"
            if buffer.device == "cpu":
                if isinstance(buffer.nbytes, int) and buffer.nbytes < POOLED_BYTES:
                    made = f"empty_cpu({layout})"
                else:
                    made = f"empty_pooled({layout}, {self._printer.index(buffer.nbytes)})"
            elif buffer.device == self._gpu and buffer in self._returned:
                made = f"allocate({layout})"
            else:
                made = self._empty(layout, buffer.device)
            self._lines.append(f"{self._names.of(buffer)} = {made}")
            self._live.add(buffer)

    def _layout(self, view: View) -> str:
        return f"{self._printer.sizes(view.shape)}, {self._printer.sizes(view.strides)}"

    def _tensor(self, view: View) -> str:
        buffer = view.buffer
        if buffer in self._planned:
            arena, offset = self._arena(buffer.device)[0], self._arena_offset(view)
            if buffer.device == "cpu" and all(isinstance(n, int) for n in (*view.shape, *view.strides, offset)):
                if view not in self._kept:
                    self._kept[view] = self._names.fresh(buffer.name)
                return self._kept[view]
            return f"reinterpret({arena}[torch.{view.dtype}], {self._layout(view)}, {self._printer.index(offset)})"
        if view is buffer.whole:
            return self._names.of(buffer)
        place = f"{self._names.of(buffer)}, {self._layout(view)}, {self._printer.index(view.offset)}"
        return f"reinterpret({place})" if view.dtype is buffer.dtype else f"retype({place}, torch.{view.dtype})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Buffer | View):
            return self._tensor(value.whole if isinstance(value, Buffer) else value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._value(k)}: {self._value(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        return as_tuple(map(self._value, value)) if isinstance(value, tuple) else self._printer.plain(value)

    # Kernels

    def _argument(self, value: Any) -> tuple[str | None, int]:
        """A kernel's argument, as what varies from call to call plus a constant."""
        if not isinstance(value, View):
            return (None, value) if isinstance(value, int) else (self._printer.plain(value), 0)
        offset = value.offset * value.dtype.itemsize + self._planned.get(value.buffer, 0)
        if value.buffer in self._planned:
            base = self._arena(value.buffer.device)[1]
        else:
            base = f"{self._names.of(value.buffer)}.data_ptr()"
        return (base, offset) if isinstance(offset, int) else (f"{base} + {self._printer.index(offset)}", 0)

    def _context(self, device: str) -> str:
        if device not in self._contexts:
            kind = device.partition(":")[0]
            made = {"cpu": "cpu_context()", "cuda": f"(current_stream({device_number(device)}),)"}.get(kind, "()")
            self._contexts[device] = self._names.fresh(kind)
            self._lines.append(f"{self._contexts[device]} = {made}")
        return self._contexts[device]

    def _launch(self, launches: Sequence[Launch]) -> None:
        device = launches[0].device
        self._allocate([buffer for launch in launches for buffer in launch.writes])
        kernels = [
            self._names.bind(x.kernel.name, KernelCode(device, self._codes[device, x.kernel]), (device, x.kernel))
            for x in launches
        ]
        rows = [[self._argument(value) for row in launch.rows for value in row] for launch in launches]
        arguments = [self._context(device)]
        if len(launches) == 1:
            function = kernels[0]
            self._comment(launches[0])
            arguments += [_plus(*argument) for argument in rows[0]]
        else:
            frame = dict.fromkeys(text for row in rows for text, _ in row if text is not None)
            slots: dict[str | None, int] = {text: slot for slot, text in enumerate(frame)}
            wiring = tuple(tuple((slots.get(text), offset) for text, offset in row) for row in rows)
            function = self._names.bind("chain", Chain(tuple(kernels), wiring))
            for kernel, launch, row in zip(kernels, launches, rows):
                self._comment(launch)
                self._lines.append(f"#   {kernel}({', '.join(_plus(*argument) for argument in row)})")
            arguments += frame
        call = f"{function}({', '.join(arguments)})"
        checking = [x for x in launches if x.kernel.may_fault]
        if checking and not device.startswith("cuda"):
            suspects = places(origin for launch in checking for origin in launch.origins)
            self._lines += [f"if faults := {call}:", f"    raise fault_error(faults, {suspects[:4]!r})"]
        else:
            self._lines.append(call)

    def _comment(self, step: Step) -> None:
        self._lines += [f"# {place}" for place in places(step.origins[-1:])]

    # Calls and numbers

    def _call(self, call: Call) -> None:
        results = [x for x in leaves(call.results) if x is not None]
        self._allocate([x for x in call.writes if x not in results])
        if isinstance(call.function, Handle):
            function = self._names.of(call.function)
        else:
            function = self._names.imported(call.function, called=True)
        arguments = [*map(self._value, call.args)]
        arguments += [as_keyword(key, self._value(value)) for key, value in call.kwargs.items()]
        if self._gpu and call.draws:
            function, arguments = "draw", [function, *arguments]
        self._comment(call)
        self._lines.append(self._assignment(call, f"{function}({', '.join(arguments)})"))
        self._take_results(call)

    def _assignment(self, call: Call, value: str) -> str:
        return f"{self._pattern(call.results)} = {value}" if any(x is not None for x in leaves(call.results)) else value

    def _take_results(self, call: Call) -> None:
        results = [x for x in leaves(call.results) if x is not None]
        if results and any(x is None for x in leaves(call.results)):
            self._lines.append("del _")
        self._live.update(results)
        self._unchecked += [x for x in results if isinstance(x, Buffer) and x in self._used]

    def _pattern(self, results: Any) -> str:
        if isinstance(results, list | tuple):
            return as_tuple(map(self._pattern, results))
        return "_" if results is None else self._names.of(results)

    def _conform_results(self) -> None:
        """Check each call's result as soon as the symbols of its declared layout are bound."""
        for buffer in list(self._unchecked):
            if all(x in self._live for x in variables(buffer.whole)):
                self._unchecked.remove(buffer)
                name, layout = self._names.of(buffer), self._layout(buffer.whole)
                dtype = f", torch.{buffer.dtype}" if buffer in self._addressed else ""
                self._lines.append(f"{name} = conform({name}, {layout}{dtype})")

    def _assert(self, assertion: Assert) -> None:
        condition = assertion.condition.python(self._value)
        named = (x for x in assertion.uses if not isinstance(x, Buffer | Handle))
        values = ", ".join(f"{x.name!r}: {self._names.of(x)}" for x in named)
        stated = str(assertion.condition)
        self._lines.append(f"if not ({condition}):")
        self._lines.append(f"    raise assertion_error({assertion.message!r}, {stated!r}, {{{values}}})")

    # Branches, loops and functions

    def _control(self, step: Control) -> None:
        bodies = list(map(self._names.of_body, step.bodies, step.roles))
        operands = list(map(self._value, step.operands))
        self._comment(step)
        if isinstance(step, While):
            self._while(step, bodies, operands)
        elif isinstance(step, ForEach):
            self._for_each(step, bodies[0], operands)
        else:
            calls = [self._assignment(step, f"{body}({_list(operands)})") for body in bodies]
            if isinstance(step, Branch):
                calls = [f"if {self._value(step.args[0])}:", f"    {calls[0]}", "else:", f"    {calls[1]}"]
            self._lines += calls
        self._take_results(step)

    def _while(self, step: While, bodies: Sequence[str], operands: Sequence[str]) -> None:
        inputs = _list(["*carried", *operands[step.carried :]])
        self._lines += [
            f"carried, turns = {_list(operands[: step.carried])}, {'[]' if step.stacks else 0}",
            f"while {bodies[0]}({inputs})[0]:",
            f"    carried = {bodies[1]}({inputs})",
            "    turns.append(carried)" if step.stacks else "    turns += 1",
            self._assignment(
                step, "stacked(turns or [carried])" if step.stacks else "carried if turns else cloned(carried)"
            ),
            "del carried, turns",
        ]

    def _for_each(self, step: ForEach, body: str, operands: Sequence[str]) -> None:
        count, stacks = step.carried, step.results[step.carried :]
        self._allocate([x for x in stacks if x is not None])
        sliced, others = operands[count : count + step.sliced], operands[count + step.sliced :]
        inputs = _list([f"*carried[:{count}]", *(f"{x}[row]" for x in sliced), *others])
        self._lines += [
            f"carried = {_list(operands[:count])}",
            f"for row in range(len({sliced[0]})):",
            f"    carried = {body}({inputs})",
            *(f"    {self._names.of(x)}[row] = carried[{at}]" for at, x in enumerate(stacks, count) if x is not None),
            self._assignment(step, _list([f"*carried[:{count}]", *map(self._value, stacks)])),
            "del carried",
        ]


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def _plus(text: str | None, offset: int) -> str:
    if text is None:
        return str(offset)
    return f"{text} + {offset}" if offset else text


def _addressed_buffers(program: Program) -> set[Buffer]:
    """The buffers whose memory is reached by address, so that a wrong shape or dtype would be a stray access."""
    calls = [(step.args, dict(step.kwargs)) for step in program.steps if isinstance(step, Call)]
    views = (x for x in leaves([calls, program.outputs]) if isinstance(x, View))
    found = {view.buffer for view in views if view is not view.buffer.whole}
    return found.union(*(step.reads + step.writes for step in program.steps if isinstance(step, Launch)))
