"""Turns saved results into the manual's tables and chart.

A page asks for a table with the lines `<!-- benchmark cpu kernels -->` and `<!-- end -->`, and for the
summary of all devices with `<!-- benchmark summary -->` or the shorter `<!-- benchmark headlines -->`.
"""

import json
import re
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from .studies import Study, studies

SLOT = re.compile(r"(<!-- benchmark (?P<what>[^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
PER_SECOND = {"µs": 1e6, "ms": 1e3, "s": 1}
CHARTED = "kernels", "models"
SUMMARISED = {
    "models": "models",
    "decode": "decoders, one token",
    "prefill": "decoders, a prompt",
    "attention": "kinds of attention",
    "training": "networks, training",
    "kernels": "fused kernels",
}
HEADLINES = "models", "decode", "attention"
UNMEASURED = "Not measured."


def load(folder: Path) -> dict[str, dict]:
    """The results by device and study, from files such as `cpu/kernels.json`. `cpu-intel` is a second CPU's."""
    results: dict[str, dict] = {}
    for path in sorted(folder.glob("*/*.json")):
        results.setdefault(path.parent.name, {})[path.stem] = json.loads(path.read_text())
    return results


def markdown(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def figure(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def mean_ratio(rows: list[dict], over: str, under: str) -> str:
    return f"{statistics.geometric_mean(row[over] / row[under] for row in rows):.2f}×"


def timed(result: dict) -> dict[str, dict[str, float]]:
    return {name: row for name, row in result["rows"].items() if row}


def table(study: Study, result: dict) -> str:
    present = {name for row in timed(result).values() for name in row} or set(study.contenders)
    contenders = [name for name in study.contenders if name in present]
    study = replace(study, contenders=contenders, ratios=[pair for pair in study.ratios if present.issuperset(pair)])
    blank = [""] * len(study.contenders)
    rows = []
    for name, row in result["rows"].items():
        if row is None:
            rows.append([name, "failed", *blank[1:], *[""] * len(study.ratios)])
        else:
            times = [figure(row[contender] * PER_SECOND[study.unit]) for contender in study.contenders]
            rows.append([name, *times, *(mean_ratio([row], *pair) for pair in study.ratios)])
    for state in (", cold", ", warm") if study.unit == "s" else ("",):
        group = [row for name, row in timed(result).items() if name.endswith(state)]
        if len(group) > 1:
            means = [f"**{mean_ratio(group, *pair)}**" for pair in study.ratios]
            rows.append([f"**geometric mean{state}**", *blank, *means])
    header = [f"Time, {study.unit}", *study.contenders, *(" ÷ ".join(pair) for pair in study.ratios)]
    return f"{markdown(header, rows)}\n\n{result['machine']}; {result['software']}."


def measured(results: dict, names: Iterable[str]) -> list[tuple[str, str, dict]]:
    return [
        (device, study, found[study])
        for device, found in results.items()
        for study in names
        if study in found and timed(found[study])
    ]


def against_best_inductor(row: dict[str, float]) -> dict[str, float]:
    return {**row, "Inductor": min(seconds for name, seconds in row.items() if name.startswith("Inductor"))}


def summary(results: dict, headlines: bool = False) -> str:
    """A GPU's figures make a headline only if Inductor also ran in a mode with CUDA graphs."""
    rows = []
    for device, study, result in measured(results, HEADLINES if headlines else SUMMARISED):
        times = {name: against_best_inductor(row) for name, row in timed(result).items()}
        lacks_modes = device == "cuda" and not any(x.startswith("Inductor,") for row in times.values() for x in row)
        worst = min(times, key=lambda name: times[name]["Inductor"] / times[name]["stridewise"])
        means = [mean_ratio(list(times.values()), peer, "stridewise") for peer in ("eager", "Inductor")]
        means[1] += " (default mode)" if lacks_modes else ""
        least = f"{mean_ratio([times[worst]], 'Inductor', 'stridewise')} ({worst})"
        if not (headlines and lacks_modes):
            rows.append([short_name(result["machine"]), f"{len(times)} {SUMMARISED[study]}", *means, least])
    header = ["Machine", "Workloads", "Speed-up over eager", "Over Inductor's best mode", "Least over it"]
    return markdown(header, rows, text_columns=2) if rows else UNMEASURED


def short_name(machine: str) -> str:
    return re.sub(r"\(R\)| Processor| @ \S+|, AVX\w*| \d+GB HBM\w*|, \w*float\d+$", "", machine)


def fill(page: str, results: dict) -> str:
    def content(what: str) -> str:
        if what in ("summary", "headlines"):
            return summary(results, what == "headlines")
        device, study = what.split()
        result = results.get(device, {}).get(study)
        return table(studies(device)[study], result) if result else UNMEASURED

    return SLOT.sub(lambda slot: f"{slot[1]}{content(slot['what'])}\n{slot[3]}", page)


def draw_chart(results: dict, path: Path) -> None:
    """Each workload's speed-up over eager, for Inductor in its best mode and for stridewise."""
    panels: dict[str, dict] = {}
    for _, _, result in measured(results, CHARTED):
        rows = {name: against_best_inductor(row) for name, row in timed(result).items()}
        panels.setdefault(result["machine"], {}).update(rows)
    if not panels:
        return
    height = 1.3 + 0.26 * max(map(len, panels.values()))
    chart = Figure(figsize=(6 * len(panels), height), layout="constrained")
    for axes, (machine, rows) in zip(chart.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for contender, shift, colour in ("Inductor", -0.2, "#a8adb5"), ("stridewise", 0.2, "#1f6feb"):
            gains = [row["eager"] / row[contender] for row in rows.values()]
            places = [n + shift for n in range(len(rows))]
            bars = axes.barh(places, [gain - 1 for gain in gains], 0.4, left=1, color=colour, label=contender)
            axes.bar_label(bars, [f"{gain:.1f}" for gain in gains], padding=2, fontsize=7)
        axes.use_sticky_edges = False
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.margins(x=0.1, y=0.01)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), rows, fontsize=9)
        axes.invert_yaxis()
        axes.set_title(machine, fontsize=10)
        axes.set_xlabel("speed-up over eager")
        axes.spines[["top", "right"]].set_visible(False)
    chart.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    chart.savefig(path, dpi=110)
