"""What a command loads, which is most of a quick command's time."""

import subprocess
import sys

INSPECT = """
import sys
from lpconvert.cli import main

main(["inspect", "--quiet"], standalone_mode=False)
needless = {"sympy", "jinja2", "onnxruntime", "lpconvert.samples", "lpconvert.passes"}
assert not needless & sys.modules.keys(), needless & sys.modules.keys()

import onnx_ir as ir

assert (ir.SymbolicDim("max(n, 3)") * 2).evaluate({"n": 5}) == 10
import sympy

assert type(sympy) is type(sys) and ir.SymbolicDim(sympy.Symbol("n") + 1).value == "n + 1"
"""


def test_inspect_loads_only_what_it_uses_and_sympy_still_works():
    subprocess.run([sys.executable, "-c", INSPECT], check=True)
