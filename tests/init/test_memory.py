import subprocess
import sys
import weakref

import torch

from miniai.init import clean_mem


def test_the_last_traceback_lets_go_of_its_tensors(monkeypatch):
    held = []

    def fail():
        big = torch.zeros(3)
        held.append(weakref.ref(big))
        raise ValueError

    try:
        fail()
    except ValueError as error:
        monkeypatch.setitem(vars(sys), "last_traceback", error.__traceback__)
    assert held[0]() is not None
    clean_mem()
    assert held[0]() is None and not hasattr(sys, "last_traceback")


def test_ipython_lets_go_of_its_outputs_and_goes_on(tmp_path, monkeypatch):
    program = """
import weakref
from IPython.core.interactiveshell import InteractiveShell
shell, held = InteractiveShell.instance(), weakref.WeakSet()
shell.push({"held": held})
def run(cell):
    result = shell.run_cell(cell, store_history=True)
    result.raise_error()
run("import torch; from miniai.init import clean_mem; _index = 3")
run("(lambda t: held.add(t) or t)(torch.nn.ReLU())")
assert len(held) == 1
run("clean_mem()")
assert not held
run("_index + 1")
assert shell.user_ns["Out"] == {4: 4} and shell.user_ns["_"] == 4 and shell.user_ns["In"][1] == ""
"""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
