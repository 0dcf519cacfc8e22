"""Plots of statistics over the steps of a fit, for a few layers or for many."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from miniai.activations.layer import Layer
from miniai.activations.measure import DEAD, HIST, MEAN, STD, TOP
from miniai.plot import as_text, get_grid, subplots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Size = tuple[float, float] | None
Curve = tuple[Any, Any]  # steps and values

MAX_LINES = 10  # the colours that a legend can tell apart
MAX_COLUMNS = 2_000  # of an image: more than a screen shows


def _panels(layers: Sequence[Layer], figsize: Size, ylabel: str) -> Iterator[tuple[Axes, np.ndarray, np.ndarray]]:
    """For each layer: titled axes in a grid, its steps and its table."""
    ncols = min(math.ceil(math.sqrt(len(layers))), 5) if len(layers) > 3 else len(layers)
    size = figsize or (max(11.0, 2.6 * ncols), 1.0 + 1.7 * math.ceil(len(layers) / ncols))
    fig, axes = get_grid(len(layers), ncols=ncols, figsize=size, layout="constrained")
    fig.supxlabel("Training batch", size="medium")
    fig.supylabel(ylabel, size="medium")
    for ax, layer in zip(axes.flat, layers):
        ax.set_title(as_text(textwrap.fill(layer.name, int(12 * size[0] / ncols))), size=9)
        ax.tick_params(labelsize=8)
        yield ax, np.array(layer.series.steps), layer.series.table().numpy()


def _resampled(steps: Any, values: np.ndarray, last: int) -> np.ndarray:
    """`values` at evenly spaced steps from 0 to `last`: each takes the latest row recorded by then."""
    grid = np.linspace(0, last, min(last + 1, MAX_COLUMNS)).round()
    return np.asarray(values)[np.maximum(np.searchsorted(steps, grid, side="right") - 1, 0)]


def histograms(layers: Sequence[Layer], figsize: Size) -> None:
    """An image of each layer's histograms."""
    for ax, steps, table in _panels(layers, figsize, "Magnitude (colour: log of the count)"):
        image = np.log1p(_resampled(steps, table[:, HIST], steps[-1])).T
        ax.imshow(image, origin="lower", aspect="auto", interpolation="nearest", extent=(0, steps[-1] + 1, 0, TOP))


def dead_shares(layers: Sequence[Layer], figsize: Size) -> None:
    """Each layer's share of values in the first bin, and of units that do not vary."""
    for ax, steps, table in _panels(layers, figsize, "Share"):
        counts = table[:, HIST]
        ax.plot(steps, counts[:, 0] / counts.sum(1), label="values of magnitude below 0.25")
        ax.plot(steps, table[:, DEAD], label="units that do not vary")
        ax.set_ylim(-0.03, 1.03)
    ax.figure.legend(handles=ax.lines, loc="outside upper center", ncols=2, frameon=False)


def means_and_deviations(layers: Sequence[Layer], figsize: Size) -> None:
    """The means of all layers beside their deviations."""
    tables = [(layer.series.steps, layer.series.table()) for layer in layers]
    curves = {
        title: [(steps, table[:, column]) for steps, table in tables]
        for title, column in (("Mean", MEAN), ("Standard deviation", STD))
    }
    compare_layers([layer.name for layer in layers], curves, {"Standard deviation"}, figsize)


def compare_layers(
    names: list[str], curves: dict[str, list[Curve]], logarithmic: Collection[str], figsize: Size
) -> None:
    """A panel for each title, with a curve for each layer: as lines where they are few, else as rows of a heat map."""
    few = len(names) <= MAX_LINES
    size = figsize or (11, 4 if few else 1.8 + 0.16 * len(names))
    fig, axes = subplots(1, len(curves), figsize=size, layout="constrained", sharey=not few)
    labels = [as_text(name) for name in names]
    for ax, (title, of_layers) in zip(axes, curves.items()):
        values = np.concatenate([np.asarray(values) for _, values in of_layers])
        shown = values[np.isfinite(values) & ((values > 0) | (title not in logarithmic))]
        log = title in logarithmic and len(shown) > 0
        if few:
            for (steps, values), label in zip(of_layers, labels):
                ax.plot(steps, values, label=label, linewidth=1)
            ax.set_yscale("log" if log else "linear")
        else:
            _heat_map(ax, of_layers, shown, log)
            ax.set_yticks(range(len(names)), labels, size=8)
        ax.set(title=title, xlabel="Training batch")
    if few:
        fig.legend(handles=axes[0].lines, loc="outside right upper", frameon=False, fontsize=9)


def _heat_map(ax: Axes, curves: list[Curve], shown: np.ndarray, log: bool) -> None:
    from matplotlib import colormaps, colors

    last = max(steps[-1] for steps, _ in curves)
    image = np.stack([_resampled(steps, values, last) for steps, values in curves])
    # Percentiles, so that one spike does not wash out the rest.
    low, high = np.percentile(shown if log else np.abs(shown), [1, 99]) if len(shown) else (0, 0)
    norm = colors.LogNorm(low, high) if log else colors.Normalize(-(high or 1), high or 1)
    drawn = ax.imshow(
        np.maximum(image, low / 2) if log else image,
        colormaps["viridis" if log else "coolwarm"].with_extremes(bad="black"),
        norm,
        aspect="auto",
        interpolation="nearest",
        extent=(0, last + 1, len(curves) - 0.5, -0.5),
    )
    label = None if np.isfinite(image).all() else "black: no finite value"
    ax.figure.colorbar(drawn, location="bottom", pad=0.01, aspect=40, extend="both", label=label)
