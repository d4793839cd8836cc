"""Print a requirement for each dependency at its lower bound, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

# The builder is a download of its own, and its bound is the release that the tests use.
_LEFT_OUT = ("dev", "tensorrt")


def lowest_bounds() -> list[str]:
    """With ONNX Runtime's CPU package on every platform, since the other tests have the GPU's."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + [
        x for name in extras if name not in _LEFT_OUT for x in extras[name]
    ]
    pins = (re.sub(r">=([\d.]+).*", r"==\1", x) for x in requirements)
    return [pin for pin in pins if not pin.startswith("onnxruntime-gpu")]


if __name__ == "__main__":
    print(*lowest_bounds(), sep="\n")
