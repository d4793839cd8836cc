"""Loading a function that the user names as FILE.py:FUNC."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lpconvert.errors import ConfigError, brief, suggestion


class _Siblings:
    """Lets one folder's modules be imported at a time, since two may each hold a utils.py."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._set_aside: dict[Path, dict[str, ModuleType]] = {}

    def switch_to(self, folder: Path) -> None:
        if self._folder not in (None, folder):
            self._leave()
        if str(folder) not in sys.path:  # else the caller imports from it too, and it is theirs
            sys.path.append(str(folder))  # last, so that a sibling cannot shadow a library
            for name, module in self._set_aside.pop(folder, {}).items():
                sys.modules.setdefault(name, module)
            self._folder = folder

    def _leave(self) -> None:
        folder, self._folder = self._folder, None
        assert folder is not None
        roots = {name for name, x in sys.modules.copy().items() if _lies_in(folder, name, x)}
        names = [name for name in sys.modules.copy() if name.partition(".")[0] in roots]
        self._set_aside[folder] = {name: sys.modules.pop(name) for name in names}
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


_siblings = _Siblings()


def _lies_in(folder: Path, name: str, module: ModuleType) -> bool:
    """Whether a top-level module or package was imported from right inside the folder."""
    spec = None if "." in name else getattr(module, "__spec__", None)
    places = [] if spec is None else spec.submodule_search_locations or [spec.origin]
    return any(place and Path(place).parent == folder for place in places)


def load_function(spec: str) -> Callable[..., Any]:
    """Run FILE.py as a module, and return its FUNC."""
    path, name = split_spec(spec)
    module = _run_file(path)
    function = getattr(module, name, None)
    if function is None:
        known = [key for key, value in vars(module).items() if callable(value)]
        raise ConfigError(f"{path} has no function '{name}'.{suggestion(name, known)}")
    if not callable(function):
        raise ConfigError(f"'{name}' in {path} is a {type(function).__name__}, not a function.")
    return function


def split_spec(spec: str) -> tuple[Path, str]:
    """The file and the function's name. The last colon parts them, as a drive has one too."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise ConfigError(f"'{spec}' does not name a function. Write it as FILE.py:FUNC.")
    return Path(file).expanduser(), name


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from error
    path = path.resolve()
    # Its own name could shadow a real module, or another file of the same name.
    module = ModuleType(f"_lpconvert_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _siblings.switch_to(path.parent)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise ConfigError(f"cannot load {path}: {type(error).__name__}: {brief(error)}") from error
    return module
