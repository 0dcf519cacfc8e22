"""ProgressCB in real JupyterLab, in Chromium. Run with `pytest -m browser`; screenshots go to each test's tmp_path."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
import pytest

pytestmark = pytest.mark.browser

PATIENCE = 120  # seconds
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
LAB_FLAGS = [
    "--ip=127.0.0.1",
    "--port=0",
    "--no-browser",
    "--allow-root",
    "--LabApp.expose_app_in_browser=True",
    # Without these three, JupyterLab asks the internet for news, updates and extensions.
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]

SETUP = """
import time

import torch
import torch.nn.functional as F
from torch import nn

from miniai import Callback, DataLoaders, HooksCB, Learner, MetricsCB, ProgressCB, accuracy

class Slow(Callback):
    def after_batch(self, learn):
        time.sleep(0.1)

torch.manual_seed(0)
x = torch.randn(400, 4)
y = (x.sum(1) > 0).long()
dls = DataLoaders.from_tensors((x[:320], y[:320]), (x[320:], y[320:]), 32)
cbs = [MetricsCB(accuracy), ProgressCB(plot=True), HooksCB(lambda *args: None)]
learn = Learner(nn.Sequential(nn.Linear(4, 2)), dls, F.cross_entropy, cbs=cbs)
print("ready")
"""


def wait_for(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return value


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A JupyterLab on loopback that shares no settings with the user's: its folder, address and token."""
    home, folder, token = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("notebooks"), secrets.token_hex()
    env = {f"JUPYTER_{name}_DIR": str(home / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    env |= {"IPYTHONDIR": str(home / "ipython"), "JUPYTER_TOKEN": token}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *LAB_FLAGS], cwd=folder, env=os.environ | env) as server:
        try:
            wait_for(lambda: list(home.glob("RUNTIME/jpserver-*-open.html")))  # written after the file below
            (info,) = home.glob("RUNTIME/jpserver-*.json")
            yield folder, json.loads(info.read_text())["url"], token
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need `chromium` on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


class OpenNotebook:
    """A notebook in a browser tab, with its first cell run."""

    def __init__(self, page, lab, name, sources):
        folder, url, token = lab
        self.page, self.path = page, folder / f"{name}.ipynb"
        cells = [nbformat.v4.new_code_cell(source.strip()) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.path)
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(f"{url}doc/tree/{self.path.name}?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.run(0).get_by_text("ready", exact=True).wait_for()

    def command(self, name):
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)

    def run(self, index):
        """Start a cell, and return its outputs."""
        self.cell(index).locator(".cm-content").click()
        self.page.keyboard.press("Control+Enter")
        return self.cell(index).locator(".jp-OutputArea")

    def has_run(self, index, count):
        return self.cell(index).locator(".jp-InputPrompt").inner_text() == f"[{count}]:"


@pytest.fixture
def notebook(lab, browser, tmp_path):
    page = browser.new_page(viewport={"width": 1100, "height": 1800})
    yield lambda *sources: OpenNotebook(page, lab, tmp_path.name, [SETUP, *sources])
    page.screenshot(path=tmp_path / "end.png")
    page.close()


def look(outputs):
    """What a cell shows at one instant."""
    return outputs.evaluate("""area => ({
        bars: [...area.querySelectorAll('progress')].map(bar => bar.value),
        rows: area.querySelectorAll('tbody tr').length,
        plots: [...area.querySelectorAll('img')].map(image => image.src),
    })""")


def test_bars_move_the_table_grows_and_one_plot_is_redrawn(notebook, tmp_path):
    nb = notebook("learn.fit(8, cbs=Slow())")
    outputs, seen = nb.run(1), []

    def watch():
        seen.append(look(outputs))
        if seen[-1]["plots"] and not (tmp_path / "running.png").exists():
            nb.page.screenshot(path=tmp_path / "running.png")
        return nb.has_run(1, 2)

    wait_for(watch)
    end = look(outputs)
    epochs, batches = zip(*(view["bars"] for view in seen if view["bars"]))
    assert len(set(epochs)) >= 3 and len(set(batches)) >= 3
    rows = [view["rows"] for view in seen]
    assert rows == sorted(rows) and len(set(rows)) >= 3
    assert all(len(view["plots"]) <= 1 for view in seen)
    assert len({plot for view in [*seen, end] for plot in view["plots"]}) >= 2
    assert (end["bars"], end["rows"], len(end["plots"])) == ([], 16, 1)


def test_an_interrupted_cell_runs_again(notebook, tmp_path):
    nb = notebook("n_epochs = 1000", "learn.fit(n_epochs, cbs=Slow())", "n_epochs = 2", "learn.model[0]._forward_hooks")
    nb.run(1)
    outputs = nb.run(2)
    wait_for(lambda: look(outputs)["rows"] >= 2)
    nb.command("notebook:interrupt-kernel")
    wait_for(lambda: nb.has_run(2, 3))
    nb.page.screenshot(path=tmp_path / "interrupted.png")
    stopped = look(outputs)
    assert "KeyboardInterrupt" in outputs.inner_text()
    assert not stopped["bars"] and stopped["rows"] >= 2 and len(stopped["plots"]) == 1
    nb.run(4).get_by_text("OrderedDict()").wait_for()

    nb.run(3)
    nb.run(2)
    wait_for(lambda: nb.has_run(2, 6))
    end = look(outputs)
    assert (end["bars"], end["rows"], len(end["plots"])) == ([], 4, 1)
    assert "KeyboardInterrupt" not in outputs.inner_text()


def test_fifty_epochs_leave_a_small_notebook(notebook):
    nb = notebook("learn.fit(50)")
    outputs = nb.run(1)
    wait_for(lambda: nb.has_run(1, 2))
    assert look(outputs)["rows"] == 100
    nb.command("docmanager:save")
    wait_for(lambda: "image/png" in nb.path.read_text())
    assert len(nbformat.read(nb.path, as_version=4).cells[1].outputs) == 2
    assert nb.path.stat().st_size < 60_000


def test_a_metrics_name_is_shown_as_typed(notebook):
    names = ["<b>bold</b>", "from $1 to $2", r"\(x\)"]
    control = "from IPython.display import HTML\nHTML('$x$')"
    fit = (
        f"Learner(learn.model, dls, F.cross_entropy, cbs=[MetricsCB(**dict.fromkeys({names}, accuracy)), ProgressCB()])"
    )
    nb = notebook(f"{fit}.fit(1)", control)
    outputs = nb.run(1)
    nb.run(2).locator("mjx-container").wait_for()  # mathematics is being typeset by now
    assert outputs.locator("th").all_inner_texts()[:3] == names
    assert outputs.locator("mjx-container, b").count() == 0
