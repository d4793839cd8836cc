"""Loading a function that the user names as FILE.py:FUNC."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from lpconvert.errors import ConfigError, brief, suggestion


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
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a sibling cannot shadow a library
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise ConfigError(f"cannot load {path}: {type(error).__name__}: {brief(error)}") from error
    return module
