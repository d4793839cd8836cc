"""Raw results, one JSON file each, so that an interrupted run resumes."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

Result = dict[str, Any]

FAMILIES = ("lpconvert", "modelopt")
_PACKAGES = ("lpconvert", "onnx", "onnxruntime", "onnxruntime-gpu", "onnxconverter-common", "nncf")


@dataclass(frozen=True)
class Results:
    """One section's results, by row and column."""

    folder: Path
    redo: Collection[str] = ()
    """Rows and columns to measure again, or `all`."""

    def get(self, row: str, column: str) -> Result | None:
        path = self._path(row, column)
        return json.loads(path.read_text()) if path.exists() else None

    def ensure(self, row: str, column: str, measure: Callable[[], Result]) -> None:
        path = self._path(row, column)
        if path.exists() and not ({"all", row} & {*self.redo} or is_named(column, self.redo)):
            return
        result = measure()
        print(f"{self.folder.name} {row} {column}: {json.dumps(result)}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(result | {"machine": describe_machine()}, indent=1))
        partial.replace(path)

    def machines(self) -> list[str]:
        """Where the stored results were measured. A resumed run may have more than one."""
        return sorted({json.loads(x.read_text())["machine"] for x in self.folder.glob("*/*.json")})

    def _path(self, row: str, column: str) -> Path:
        return self.folder / row / f"{column}.json"


def is_named(tool: str, names: Collection[str]) -> bool:
    """`lpconvert` and `modelopt` also name each of their settings, such as `lpconvert-int4`."""
    family = tool.partition("-")[0]
    return tool in names or (family in FAMILIES and family in names)


def invalid(error: Exception) -> Result:
    return {"invalid": " ".join(str(error).split())[:200]}


def describe_gpu() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    name = shutil.which(query[0]) and subprocess.run(query, capture_output=True, text=True).stdout
    return (name or "unknown").strip()


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    processor = f"{facts.get('model name', platform.machine())}, {os.cpu_count()} cores"
    if flags := facts.get("flags", "").split():
        vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "SSE"
        has_vnni = "avx512_vnni" in flags or "avx_vnni" in flags
        processor += f", {vectors} {'with' if has_vnni else 'without'} VNNI"
    versions = [
        f"{name} {found.version}"
        for name in _PACKAGES
        for found in list(metadata.distributions(name=name))[:1]
    ]
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{processor}; {system}; {', '.join(versions)}"
