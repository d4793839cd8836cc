"""The plots of accuracy against speed or size: one panel a model, one point a tool."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.corpus import INT8_BUDGETS, MODELS
from benchmarks.language_models import DECODERS
from benchmarks.results import Results
from benchmarks.tables import TITLES, is_unchanged

_COLUMNS = 5
_STYLES = {
    "lpconvert": {"marker": "*", "color": "#d55e00", "markersize": 15, "zorder": 3},
    "lpconvert-dynamic": {"marker": "v", "color": "#d55e00", "markersize": 8, "zorder": 3},
    "ort-dynamic": {"marker": "o", "color": "#0072b2", "markersize": 8},
    "ort-optimizer": {"marker": "P", "color": "#56b4e9", "markersize": 8},
    "ort-static": {"marker": "s", "color": "#009e73", "markersize": 7},
    "ort-every-op": {"marker": "D", "color": "#cc79a7", "markersize": 6},
    "nncf": {"marker": "^", "color": "#555555", "markersize": 8},
}
_OURS = {"color": "#d55e00", "markersize": 8, "zorder": 3}
_INT4_STYLES = {
    "lpconvert-int4": _STYLES["lpconvert"],
    "lpconvert-max-kl": _STYLES["lpconvert"] | {"fillstyle": "none"},
    "lpconvert-no-search": _OURS | {"marker": "X"},
    "lpconvert-no-samples": _OURS | {"marker": "v"},
    "lpconvert-int8": _OURS | {"marker": "P"},
    "ort-int4": _STYLES["ort-dynamic"],
    "ort-k-quant": _STYLES["ort-static"],
    "nncf": _STYLES["nncf"],
}


def plot_int8(results: Results, path: Path) -> None:
    names = [name for name in MODELS if any(results.get(name, tool) for tool in _STYLES)]
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(12, 2.5 * rows + 0.8), layout="constrained")
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(rows, _COLUMNS, place, title=name)
        panel.axvline(1, color="0.75", linewidth=1)
        panel.axhline(INT8_BUDGETS[name], color="0.75", linewidth=1, linestyle="--")
        panel.update_datalim([(0, 0)])
        for tool, style in _STYLES.items():
            if "sqnr_db" in (result := results.get(name, tool) or {}) and not is_unchanged(result):
                panel.plot(result["speedup"], result["sqnr_db"], **style)
        panel.margins(0.12)
        panel.set_xlim(left=0)
        panel.locator_params(nbins=5)
        panel.spines[["top", "right"]].set_visible(False)
    keys = _keys(_STYLES)
    keys.append(Line2D([], [], color="0.75", linestyle="--", label="lpconvert's budget"))
    figure.legend(handles=keys, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("Speed-up over fp32, on one thread")
    figure.supylabel("SQNR in dB")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def plot_int4(results: Results, path: Path) -> None:
    names = [name for name, tools in DECODERS.items() if any(results.get(name, x) for x in tools)]
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for place, name in enumerate(names, start=1):
        panel = figure.add_subplot(1, len(names), place, title=name)
        panel.update_datalim([(0, 0)])
        for tool, style in _INT4_STYLES.items():
            if "kl" in (result := results.get(name, tool) or {}):
                panel.plot(result["megabytes"], result["kl"], clip_on=False, **style)
        panel.margins(0.12)
        panel.set_xlim(left=0)
        panel.set_ylim(bottom=0)
        panel.locator_params(nbins=5)
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=_keys(_INT4_STYLES), loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("Size in MB")
    figure.supylabel("KL divergence from fp32")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def _keys(styles: dict[str, dict]) -> list[Line2D]:
    return [
        Line2D([], [], linestyle="", label=TITLES[tool].replace("`", ""), **style)
        for tool, style in styles.items()
    ]
