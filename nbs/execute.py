"""Run the notebooks and save their outputs in place: `python nbs/execute.py [NOTEBOOK ...]`."""

import base64
import io
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))
KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}


def execute(notebook: nbformat.NotebookNode) -> None:
    """Fill in the notebook's outputs, with a new kernel in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop what depends on the machine or the editor, and shrink the pictures."""
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            for output in cell.outputs:
                if "image/png" in output.get("data", ()):
                    output.data["image/png"] = with_palette(output.data["image/png"])


def with_palette(png: str) -> str:
    """A base64 PNG in 256 colours, which is about a third of the size."""
    image, smaller = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(smaller, "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        print(path, flush=True)
        notebook = nbformat.read(path, as_version=4)
        execute(notebook)
        tidy(notebook)
        nbformat.write(notebook, path)
