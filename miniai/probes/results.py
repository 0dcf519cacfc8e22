"""How a probe's result is shown exactly once, in a script and in a notebook."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def announce(result: object) -> None:
    """Print a result in a script. A notebook or a prompt shows what a call returns by itself."""
    ipython = sys.modules.get("IPython")
    if not (hasattr(sys, "ps1") or (ipython and ipython.get_ipython())):
        print(result, flush=True)


class Picture:
    """A result with a matplotlib `figure`: save it with `figure.savefig(path)`, or open it with `plt.show()`."""

    def __init__(self, figure: Figure) -> None:
        self.figure = figure

    def _ipython_display_(self) -> None:
        import matplotlib.pyplot as plt
        from IPython.display import display

        # A notebook draws each open figure when the cell ends, and then closes it.
        if all(plt.figure(number) is not self.figure for number in plt.get_fignums()):
            display(self.figure)
