"""A GPU's data sheet, and the roofline that follows from it."""

from collections.abc import Mapping
from typing import NamedTuple

from gradbook.lab.figures import INK, canvas
from gradbook.lab.output import BLUE, GRAY, ORANGE, Output


class DataSheet(NamedTuple):
    """A GPU's nominal limits. A real GPU sustains less."""

    name: str
    bandwidth: float  # bytes a second, to and from HBM
    matmul: float  # FLOP/s of dense bf16 matmuls, on the tensor cores
    scalar: float  # FLOP/s of all other float32 arithmetic


H100 = DataSheet("H100 SXM", bandwidth=3.35e12, matmul=989e12, scalar=67e12)


def plot_roofline(intensities: Mapping[str, float], *, alt: str, card: DataSheet = H100) -> Output:
    """The roofline of a GPU's data sheet, with a point on it for each op's FLOPs per byte."""
    ridge, peak = card.matmul / card.bandwidth, card.matmul / 1e12
    low, high = min(0.1, min(intensities.values()) / 2), max(1e4, 2 * max(intensities.values()))

    def roof(intensity: float) -> float:
        return peak * min(1, intensity / ridge)

    with canvas(alt, 3.5) as drawing:
        ax = drawing.axes
        for span, color, label in [((low, ridge), ORANGE, "memory"), ((ridge, high), BLUE, "arithmetic")]:
            ax.loglog(span, [roof(x) for x in span], color=color)
            ax.fill_between(span, [roof(x) for x in span], roof(low) / 2, color=color, alpha=0.1, lw=0)
            ax.text(span[1] / 1.2, roof(low) / 1.5, f"bound by {label}", ha="right", size=9)
        ax.text(ridge / 1.15, peak * 1.25, f"ridge: {ridge:.0f} FLOPs per byte", ha="right", size=9)
        floor, ceiling = 0.0, peak / 1.9  # labels keep clear of each other, left and right of the ridge
        for label, x in sorted(intensities.items(), key=lambda item: item[1]):
            if x < ridge:
                floor = max(roof(x) / 1.15, floor * 1.75)
                place, side = (max(x, floor * ridge / peak) * 1.7, floor), "left"
            else:
                place, side, ceiling = (x, ceiling), "center", ceiling / 1.9
            ax.plot(x, roof(x), "o", color=INK, ms=5)
            line = {"arrowstyle": "-", "color": GRAY, "lw": 0.6, "relpos": (0 if x < ridge else 0.5, 0.5)}
            ax.annotate(label, (x, roof(x)), place, ha=side, va="center", size=9, arrowprops=line)
        ax.set(xlim=(low, high), ylim=(roof(low) / 2, peak * 2.5), xlabel="FLOPs per byte moved")
        ax.set_ylabel("at most, TFLOP/s")
        ax.set_title(
            f"{card.name} data sheet: {card.bandwidth / 1e12:g} TB/s, {peak:g} TFLOP/s in bf16 matmuls"
        )
    return drawing.output
