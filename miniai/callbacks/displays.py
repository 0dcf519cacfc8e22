"""Where progress is shown: a pipe or file, a terminal, or a notebook."""

from __future__ import annotations

import html
import io
import sys
import time
from typing import Any

import numpy as np

PLOT_SHARE = 0.02  # of a fit's time that redrawing the live plot may take
PLOT_POINTS = 500


def clock(seconds: float) -> str:
    """A duration as `4.2s` or `3:07`."""
    return f"{seconds:.1f}s" if seconds < 59.95 else f"{round(seconds) // 60}:{round(seconds) % 60:02d}"


class Display:
    """Plain lines, for a pipe or a file. The other displays add to this."""

    has_bars = False
    interval = 0.1  # seconds between updates of the bars

    def __init__(self, n_epochs: int) -> None:
        self.n_epochs = n_epochs
        self._widths: dict[str, int] = {}

    def start_pass(self, epoch: int, total: int | None) -> None:
        """Begin a pass of about `total` batches."""
        self.epoch, self.total, self._began = epoch, total, time.monotonic()

    def update(self, done: int, comment: str) -> None:
        """Move the bars."""

    def plot(self, losses: list[float], val_steps: list[int], val_losses: list[float], final: bool) -> None:
        """Redraw the loss curves, if that is due."""

    def add_row(self, row: dict[str, Any]) -> None:
        """Add a line to the table."""
        if list(row) != list(self._widths):
            self._widths = {name: max(len(name), len(str(value)), 6) for name, value in row.items()}
            self._print_cells(dict(zip(row, row)))
        self._print_cells(row)

    def close(self) -> None:
        """Take the bars away."""

    def _print_cells(self, row: dict[str, Any]) -> None:
        print("  ".join(str(row[name]).ljust(width) for name, width in self._widths.items()).rstrip(), flush=True)

    def _move(self, bar: Any, done: int, comment: str) -> None:
        """Draw a fastprogress bar. It never iterates the loader, as a total that is too small would cut the data."""
        elapsed = time.monotonic() - self._began
        bar.total = self.total if self.total and done <= self.total else None
        left = f", {clock(elapsed / done * (bar.total - done))} left" if bar.total else ""
        bar.on_update(done, f"{done}/{bar.total or '?'}{left}, {comment}")


class TerminalDisplay(Display):
    """A bar on the last line, below the table."""

    has_bars = True

    def __init__(self, n_epochs: int) -> None:
        from fastprogress.fastprogress import ConsoleProgressBar

        super().__init__(n_epochs)
        self._bar = ConsoleProgressBar((), total="noinfer")

    def update(self, done: int, comment: str) -> None:
        self._bar.prefix = f"Epoch {self.epoch + 1}/{self.n_epochs}"
        self._move(self._bar, done, comment)
        print("\x1b[K\r", end="", flush=True)  # so that whatever prints next starts at the margin

    def add_row(self, row: dict[str, Any]) -> None:
        self.close()
        super().add_row(row)

    def close(self) -> None:
        print("\r\x1b[K", end="", flush=True)


class NotebookDisplay(Display):
    """Two bars, a table and a plot, each one output that is updated in place."""

    has_bars = True
    interval = 0.25

    def __init__(self, n_epochs: int) -> None:
        from fastprogress.fastprogress import NBProgressBar

        super().__init__(n_epochs)
        self._epochs, self._batches = (NBProgressBar((), total=max(n_epochs, 1), leave=False) for _ in range(2))
        self._epochs.on_iter_begin()
        self._batches.on_iter_begin()
        self._shown_epoch = -1
        self._outputs: dict[str, Any] = {}
        self._head, self._rows = "", list[str]()
        self._table_due, self._table_is_stale = 0.0, False
        self._plot_due = time.monotonic() + 1.0
        self._figure: Any = None

    def update(self, done: int, comment: str) -> None:
        if self._shown_epoch != self.epoch:
            self._shown_epoch = self.epoch
            self._epochs.on_update(self.epoch, f"Epoch {self.epoch + 1}/{self.n_epochs}")
        self._move(self._batches, done, comment)
        self._show_table()

    def add_row(self, row: dict[str, Any]) -> None:
        self._head = _html_row("th", row)
        self._rows.append(_html_row("td", row.values()))
        self._table_is_stale = True
        self._show_table()

    def _show_table(self, final: bool = False) -> None:
        if self._table_is_stale and (final or time.monotonic() >= self._table_due):
            table = f"<table><thead>{self._head}</thead><tbody>{''.join(self._rows)}</tbody></table>"
            self._show("table", {"text/html": table, "text/plain": f"<{len(self._rows)} rows of metrics>"})
            # The whole table is sent each time, so a long one is sent less often.
            self._table_due, self._table_is_stale = time.monotonic() + self.interval + len(self._rows) / 1000, False

    def plot(self, losses: list[float], val_steps: list[int], val_losses: list[float], final: bool) -> None:
        if not final and time.monotonic() < self._plot_due:
            return
        self._show_table(final=True)
        if self._figure is None:
            self._figure = _loss_figure()
        began = time.monotonic()
        axes = self._figure.axes[0]
        stride = -(-len(losses) // PLOT_POINTS)
        starts = np.arange(0, len(losses), stride)
        counts = np.diff(starts, append=len(losses))
        with np.errstate(invalid="ignore"):
            axes.lines[0].set_data(starts + (counts + 1) / 2, np.add.reduceat(np.array(losses), starts) / counts)
        axes.lines[1].set_data(val_steps, val_losses)
        axes.relim()
        axes.autoscale_view()
        png = io.BytesIO()
        self._figure.canvas.print_png(png)
        self._show("plot", {"image/png": png.getvalue(), "text/plain": "<loss curves>"})
        self._plot_due = time.monotonic() + (time.monotonic() - began) / PLOT_SHARE

    def _show(self, name: str, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if name in self._outputs:
            self._outputs[name].update(bundle, raw=True)
        else:
            self._outputs[name] = display(bundle, raw=True, display_id=True)

    def close(self) -> None:
        self._show_table(final=True)
        self._epochs.on_iter_end()
        self._batches.on_iter_end()


def _html_row(tag: str, cells: Any) -> str:
    # The classes keep Jupyter from reading `$...$` as mathematics.
    texts = "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells)
    return f'<tr class="tex2jax_ignore mathjax_ignore">{texts}</tr>'


def _loss_figure() -> Any:
    """A figure that pyplot does not know of, so the notebook does not show it a second time."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = FigureCanvasAgg(Figure(figsize=(6, 3.2), dpi=80)).figure
    axes = figure.add_axes((0.12, 0.15, 0.85, 0.8), xlabel="training batch", ylabel="loss")
    axes.plot([], [], label="train")
    axes.plot([], [], "o-", markersize=4, label="valid")
    axes.legend(loc="upper right")
    return figure


def choose_display(n_epochs: int) -> Display:
    """The display for where this program runs."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return NotebookDisplay(n_epochs)
    return TerminalDisplay(n_epochs) if sys.stdout.isatty() else Display(n_epochs)
