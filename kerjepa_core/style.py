"""The Matplotlib style and the file formats of every figure."""

from pathlib import Path

import seaborn as sns
from matplotlib.figure import Figure


def use_style(*, maths: bool = True) -> None:
    """Set the global style: a colour-blind safe palette, and fonts readable at column width.

    Args:
        maths: Whether ``$...$`` in a label is rendered as mathtext. Pass False where labels hold
            user text, such as run names.
    """
    sns.set_theme(
        context="paper",
        style="whitegrid",
        palette="colorblind",
        font="DejaVu Sans",
        rc={
            "figure.figsize": (5.0, 3.1),
            "figure.dpi": 100,
            "figure.constrained_layout.use": True,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "grid.color": "0.92",
            "legend.frameon": False,
            "pdf.fonttype": 42,
            "text.parse_math": maths,
        },
    )


def save_figure(figure: Figure, stem: Path) -> None:
    """Write ``stem.png`` and ``stem.pdf``, with the same bytes on every rerun.

    Args:
        figure: The figure to save.
        stem: The output path without an extension. Its directory is created if it is missing.
    """
    stem.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(f"{stem}.png", dpi=160, bbox_inches="tight", metadata={"Software": None})
    figure.savefig(f"{stem}.pdf", bbox_inches="tight", metadata={"CreationDate": None})
