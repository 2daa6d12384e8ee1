"""Programs that begin with attention: torch's own, `flex_attention`, or written out."""

import torch

from .builder import CALLS, Builder, Kind, Value

LENGTHS = [1, 2, 3, 7, 16, 17, 33, 48, 64, 100, 129, 257, 400]


def _operands(b: Builder, lengths: list[int], group: int, dense_rows: float) -> list[Value]:
    """Queries, keys and values."""
    b.dynamic = b.one_of(False, False, False, None, b.dynamic)
    dtype = b.one_of(torch.float32, b.any_dtype())
    dtype = dtype if dtype.is_floating_point else torch.float32
    batches, queries = b.any_sizes([1, 2, 3]), b.any_sizes(lengths)
    keys = b.one_of(queries, b.any_sizes(lengths))
    heads, width = b.one_of(1, 2, 3), b.one_of(4, 8, 16, 24, 32, 64, 80)

    def operand(heads: int, lengths: list[int], width: int) -> Value:
        shapes = [(batch, heads, length, width) for batch, length in zip(batches, lengths)]
        return b.new_input(shapes, dtype, b.one_of("fine", "coarse"), dense_rows=b.chance(dense_rows))

    first = [operand(heads * group, queries, width), operand(heads, keys, width)]
    return [*first, operand(heads, keys, b.one_of(width, width, width, 16))]


def _shapes_of_mask(b: Builder, q: Value, k: Value) -> list[tuple[int, ...]]:
    lead, rows = b.one_of((), (0, 0), (1, 0), (0, 1), (1, 1)), b.one_of(q.sizes(2), q.sizes(2), [1] * CALLS)
    return [
        (*(n if kept else 1 for n, kept in zip(shape, lead)), m, keys)
        for shape, m, keys in zip(q.shapes, rows, k.sizes(2))
    ]


def scaled_dot_product(b: Builder) -> None:
    b.aligned = b.device == "cuda"  # eager's own kernels fault on misaligned operands
    group = b.one_of(1, 1, 2, 4)
    settings = q, k, _ = _operands(b, LENGTHS, group, 0.85)
    shapes = _shapes_of_mask(b, q, k)
    match b.one_of("none", "causal", "causal", "bool", "bias", "hiding bias", "window"):
        case "causal":
            settings.append("is_causal=True")
        case "bool":
            settings.append(b.new_input(shapes, torch.bool))
        case "bias":
            settings.append(b.new_input(shapes, q.dtype, "coarse"))
        case "hiding bias":
            hidden = b.one_of("-torch.inf", f"torch.finfo({q.dtype}).min")
            mask = b.new_input(shapes, torch.bool)
            settings.append(f"torch.zeros_like({mask}, dtype={q.dtype}).masked_fill({mask}, {hidden})")
        case "window":
            ones = f"{q}.new_ones({q}.shape[2], {k}.shape[2], dtype=torch.bool)"
            settings.append(f"{ones}.tril({b.one_of(0, 5)}).triu({b.one_of(-3, -40)})")
    settings += ["enable_gqa=True"] * (group > 1) + ["scale=0.125"] * b.chance(0.3)
    b.define(f"F.scaled_dot_product_attention({', '.join(map(str, settings))})", Kind.ATTENTION)


def _hidden_positions(b: Builder) -> str:
    """A test of the query `{i}` and the key `{j}`."""
    shift, window = b.one_of(0, 0, 3, -2, 70), b.one_of(1, 5, 40, 130)
    causal = b.one_of(f"({{j}} > {{i}} + {shift})", f"({{i}} + {shift} - {{j}} < 0)", f"~({{j}} <= {{i}} + {shift})")
    others = f"({{i}} - {{j}} >= {window})", f"({{i}} // {window} != {{j}} // {window})", "(({i} + {j}) % 3 == 1)"
    return b.one_of(causal, causal, f"({causal} | {b.one_of(*others)})", b.one_of(*others))


def written_out(b: Builder) -> None:
    b.trains = b.trains or b.chance(0.4)
    group = b.one_of(1, 1, 1, 2)
    q, k, v = _operands(b, LENGTHS[4:], group, 0.7)
    keys, values = (f"{x}.repeat_interleave({group}, 1)" if group > 1 else x for x in (k, v))
    at = {
        "i": f"torch.arange({q}.shape[2], device={q}.device)[:, None]",
        "j": f"torch.arange({k}.shape[2], device={q}.device)",
    }
    scores = b.one_of(f"({q} @ {keys}.mT)", f"({keys} @ {q}.mT).mT", f"torch.einsum('bhid,bhjd->bhij', {q}, {keys})")
    scores += b.one_of(".mul(0.125)", ".div(7)")
    for change in b.random.sample(["cap", "bias", "scale", "distance", "widen"], b.one_of(0, 1, 1, 2, 3)):
        match change:
            case "cap":
                scores += ".div(5).tanh().mul(5)"
            case "bias":
                scores += f".add({b.new_input(_shapes_of_mask(b, q, k), q.dtype, 'coarse')} / 4)"
            case "scale":
                scores += (
                    f".mul({b.new_input([b.one_of((), (q.sizes(1)[0], 1, 1))] * CALLS, q.dtype, 'coarse')}.sigmoid())"
                )
            case "distance":
                scores += ".sub(({i} - {j}).abs().div(16).to({dtype}))".format(**at, dtype=q.dtype)
            case "widen" if q.dtype != torch.float64:
                scores += ".float()"
    hidden = b.one_of(f"torch.finfo({q.dtype}).min", "-1e4", "-1e4" if b.trains else "-torch.inf")
    if b.chance(0.7) and q.dtype != torch.float64:
        mask = (
            b.new_input(_shapes_of_mask(b, q, k), torch.bool) if b.chance(0.25) else _hidden_positions(b).format(**at)
        )
        scores += f".masked_fill({mask}, {hidden})"
    weights = f"{scores}.softmax(-1).to({q.dtype})"
    if b.trains:  # noise in these stands for the error of taking each row's mean gradient from the result
        weights = str(b.define(weights, Kind.ROUNDED))
    if b.chance(0.2):
        weights += f".mul({b.new_input(_shapes_of_mask(b, q, k), torch.bool)})"
    forms = (
        f"{weights} @ {values}",
        f"({values}.mT @ {weights}.mT).mT",
        f"torch.einsum('bhij,bhjd->bihd', {weights}, {values})",
    )
    b.define(b.one_of(*forms), Kind.ATTENTION)


def flexible(b: Builder) -> None:
    b.trains = b.device == "cuda" and (b.trains or b.chance(0.4))  # torch has no gradient for it on a CPU
    q, k, v = _operands(b, LENGTHS, b.one_of(1, 1, 2, 4), 1)
    score = "s"
    for change in b.random.sample(["cap", "slopes", "of keys", "relative", "hide"], b.one_of(0, 1, 1, 2, 3)):
        match change:
            case "cap":
                score = f"({score} / 5).tanh() * 5"
            case "slopes":
                score += f" + {b.new_input([(n,) for n in q.sizes(1)], torch.float32, 'coarse')}[h] * (j - i) / 256"
            case "of keys":
                score += f" + {b.new_input(list(zip(q.sizes(0), k.sizes(2))), q.dtype, 'coarse')}[b, j] / 4"
            case "relative":
                score += f" + {b.new_input([(9,)] * CALLS, torch.float32, 'coarse')}[(i - j).clamp(-4, 4)] / 4"
            case "hide":
                score = f"torch.where({_hidden_positions(b).format(i='i', j='j')}, -torch.inf, {score})"
                break
    hidden = _hidden_positions(b).format(i=b.one_of("i", "i", "(i + 9 * h + b)"), j="j")
    mask = f", lambda b, h, i, j: ~{hidden}, {b.one_of(128, 128, 64, 16, 24, (32, 128))}" * b.chance(0.7)
    b.define(f"flex({q}, {k}, {v}, lambda s, b, h, i, j: {score}{mask})", Kind.ATTENTION)
