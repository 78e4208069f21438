"""Rewrite the chart and the tables of docs/performance.md from the records.

python benchmarks/losses_report.py
"""

import json
import re

import matplotlib.pyplot as plt
import pandas as pd
from losses_common import RESULTS_DIRECTORY
from matplotlib.axes import Axes

from kerjepa_core.style import use_style

PAGE = RESULTS_DIRECTORY.parents[1] / "docs" / "performance.md"
LINE_STYLES = {
    "mmd": ("C0", "-"),
    "ksd-imq": ("C1", "-"),
    "mmd-analytic": ("C2", "-"),
    "ksd-analytic": ("C3", "-"),
    "lejepa": ("C2", "--"),
    "ksd-finite": ("C3", "--"),
    "SpectralMMD": ("C0", ":"),
    "SpectralKSD": ("C1", ":"),
    "lightly": ("black", "-."),
}


def read_record(name: str) -> tuple[pd.DataFrame, str]:
    record = json.loads((RESULTS_DIRECTORY / f"losses_{name}.json").read_text())
    peer = f", lightly {record['lightly']}" if "lightly" in record else ""
    return pd.DataFrame(record["rows"]), f"{record['hardware']}; torch {record['torch']}{peer}"


def plot_timings(axes: Axes, results: pd.DataFrame, x: str, title: str) -> None:
    for name, (color, style) in LINE_STYLES.items():
        line = results[results.loss == name].sort_values(x)
        if len(line):
            label = "lightly, compiled" if name == "lightly" else name
            axes.loglog(line[x], line.ms, style, color=color, marker=".", label=label)
    axes.set_xscale("log", base=2)
    axes.set(xlabel={"n": "batch size n", "d": "dimension d"}[x], title=title)


def save_chart() -> None:
    use_style()
    cpu, _ = read_record("scaling_cpu")
    panels = [
        (cpu[cpu.d == 128], "n", "One CPU thread, one view, d = 128"),
        (cpu[cpu.n == 256], "d", "One CPU thread, one view, n = 256"),
    ]
    if (RESULTS_DIRECTORY / "losses_peer_cuda.json").exists():
        gpu, environment = read_record("peer_cuda")
        panels.append((gpu, "n", f"{environment.split(';')[0]}, 4 views, d = 128"))
    figure, all_axes = plt.subplots(1, len(panels), figsize=(3.6 * len(panels), 3.6))
    for axes, panel in zip(all_axes, panels, strict=True):
        plot_timings(axes, *panel)
    all_axes[0].set_ylabel("forward and backward (ms)")
    legend = {line.get_label(): line for axes in all_axes for line in axes.lines}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5)
    figure.savefig(PAGE.with_name("losses-speed.png"), dpi=130, metadata={"Software": None})


def format_markdown(table: pd.DataFrame, environment: str) -> str:
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return f"{environment}:\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def format_peer_table(name: str) -> str:
    results, environment = read_record(name)
    results["cell"] = results.ms.map("{:.3g}".format) + results.speedup.map(" ({:.1f}x)".format)
    results["shape"] = [f"({row.views}, {row.n}, {row.d})" for row in results.itertuples()]
    table = results.pivot(index="loss", columns="shape", values="cell")
    return format_markdown(
        table.loc[results.loss.unique(), results["shape"].unique()].reset_index(), environment
    )


def format_blocks() -> str:
    results, environment = read_record("blocks_cpu")
    is_peer = results.block_size.isna()
    speed = results.speedup.map("{:.1f}x".format).mask(is_peer, results.ms.map("{:.0f} ms".format))
    results["cell"] = speed + results.megabytes.map(", {:.0f} MB".format)
    results["shape"] = [f"({row.views}, {row.n}, {row.d})" for row in results.itertuples()]
    results["loss"] += results.block_size.map(", {:.0f}".format).mask(is_peer, "")
    table = results.pivot(index="shape", columns="loss", values="cell")
    return format_markdown(
        table.loc[results["shape"].unique(), results.loss.unique()].reset_index(), environment
    )


def format_two_sample() -> str:
    results, environment = read_record("two_sample_cpu")
    table = results[["n", "d", "kernel"]].assign(
        **{
            "ms": results.ms.map("{:.1f}".format),
            "GeomLoss ms": results.geomloss_ms.map("{:.1f}".format),
            "speed-up": results.speedup.map("{:.1f}x".format),
        }
    )
    return format_markdown(table, environment)


def format_drop_ins() -> str:
    results, environment = read_record("drop_ins_cpu")
    ratios = results["its ms"] / results.ms
    results["relative speed"] = [
        f"{r:.1f}x faster" if r >= 1 else f"{1 / r:.1f}x slower" for r in ratios
    ]
    results[["ms", "its ms"]] = results[["ms", "its ms"]].map("{:.3g}".format)
    return format_markdown(
        results.rename(columns={"beside": "baseline", "its ms": "baseline ms"}), environment
    )


def format_first_calls() -> str:
    results, environment = read_record("scaling_cpu")
    extra = (results.first_ms - results.ms).max()
    return (
        f"Over n from {results.n.min()} to {results.n.max():,} and d from {results.d.min()} to "
        f"{results.d.max()}, the first call at a new shape\ncost at most {extra:.0f} ms more than "
        f"later ones ({environment}).\nCalls of over a second were timed once."
    )


def main() -> None:
    save_chart()
    sections = {f"peer {device}": format_peer_table(f"peer_{device}") for device in ("cpu", "cuda")}
    sections |= {"peer avx2": format_peer_table("peer_avx2_cpu"), "drop ins": format_drop_ins()}
    sections |= {
        "blocks": format_blocks(),
        "two sample": format_two_sample(),
        "first calls": format_first_calls(),
        "memory": format_markdown(*read_record("memory_cpu")),
    }
    page = re.sub(
        r"<!-- ([a-z0-9 ]+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{sections[match[1]]}\n\n<!-- end -->",
        PAGE.read_text(),
        flags=re.DOTALL,
    )
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
