"""Bar charts of token rates. Importing this needs matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Panel = Mapping[str, Mapping[str, float]]  # for each contender, its rate in each case

_COLOURS = ("#0b6bcb", "#e08a1e", "#7a8793", "#a9b4be", "#d0d6dc", "#4d9b6f", "#9b6fb0", "#505a63")


def draw(title: str, panels: Mapping[str, Panel], file: Path) -> None:
    figure = Figure(figsize=(max(10, 4 * len(panels)), 3.8), layout="constrained")
    figure.suptitle(title)
    counts = [len(next(iter(panel.values()))) + 0.3 for panel in panels.values()]
    contenders = list(dict.fromkeys(name for panel in panels.values() for name in panel))
    legend = {}
    all_axes: Sequence[Any] = figure.subplots(1, len(panels), squeeze=False, width_ratios=counts)[0]
    for axes, (heading, panel) in zip(all_axes, panels.items(), strict=True):
        cases, width = list(next(iter(panel.values()))), 0.85 / len(panel)
        for index, (name, found) in enumerate(panel.items()):
            places = [cases.index(case) + (index - (len(panel) - 1) / 2) * width for case in found]
            legend[name] = axes.bar(places, list(found.values()), width, color=_COLOURS[contenders.index(name) % 8])
            axes.bar_label(legend[name], fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(cases)), cases)
        axes.set_title(f"{heading}, tokens/s", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(len(legend), 4), frameon=False)
    figure.savefig(file, dpi=110)


def draw_table(report: dict[str, Any], file: Path) -> None:
    rows = {f"batch {row['batch']}\nprompt {row['prefill_length']}": row for row in report["rows"]}
    stock = {case: row["unquantised"] for case, row in rows.items() if "unquantised" in row}
    sides = {"accelerate_awq": rows} | ({f"transformers, {report['unquantised']}": stock} if stock else {})
    panels = {
        phase: {name: {case: row[key] for case, row in side.items()} for name, side in sides.items()}
        for phase, key in (("decode", "decode_tokens_per_s"), ("prefill", "prefill_tokens_per_s"))
    }
    draw(f"{report['model']} on {report['device']}", panels, file)
