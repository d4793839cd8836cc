"""Importing onnx-ir without sympy, which takes longer to load than onnx and numpy together.

onnx-ir needs it only for arithmetic on named sizes. `importlib.util.LazyLoader` does not help,
since an import statement already counts as a use of the module.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_FOR_ARITHMETIC = ("sympy", "onnx_ir._symbolic_shapes")


class _Deferred(ModuleType):
    """Imports the module that it stands for when something in it is first used."""

    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def import_onnx_ir() -> None:
    """Only onnx-ir ever holds a stand-in. Whoever else imports sympy gets the real one."""
    stand_ins = {name: _Deferred(name) for name in _FOR_ARITHMETIC if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        importlib.import_module("onnx_ir")
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()
