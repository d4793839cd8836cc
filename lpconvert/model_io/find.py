"""Choosing the model when the command line names none."""

from pathlib import Path

from lpconvert.errors import ModelError

_OUTPUT_KINDS = ("fp16", "bf16", "int8", "fp8", "int4", "fused", "failed", "interrupted")
OUTPUT_ENDINGS = tuple(f".{kind}.onnx" for kind in _OUTPUT_KINDS)
_MAX_LISTED = 10


def find_model(folder: Path) -> Path:
    """`model.onnx`, else the folder's only .onnx file that is not one of lpconvert's outputs."""
    if (folder / "model.onnx").is_file():
        return folder / "model.onnx"
    try:
        models = sorted(path for path in folder.iterdir() if _is_model(path))
    except OSError as error:
        raise ModelError(f"cannot look for a model in {folder}: {error.strerror}.") from error
    candidates = [path for path in models if not path.name.lower().endswith(OUTPUT_ENDINGS)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        found = f"several models: {_listed(candidates)}"
    else:
        found = f"only converted models: {_listed(models)}" if models else "no .onnx file"
    raise ModelError(f"{folder.absolute()} holds {found}. Name the MODEL to use.")


def _is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.name.startswith(".") and path.is_file()


def _listed(paths: list[Path]) -> str:
    names = ", ".join(path.name for path in paths[:_MAX_LISTED])
    return names if len(paths) <= _MAX_LISTED else f"{names} and {len(paths) - _MAX_LISTED} more"
