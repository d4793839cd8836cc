"""Each section's stored results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.conversions import TOOLS, applies
from benchmarks.corpus import INT8_BUDGETS, MODELS
from benchmarks.cost import (
    METHODS,
    NODE_COUNTS,
    SAMPLE_COUNTS,
    SEARCH_GAIN_DB,
    SEARCH_NODE_COUNTS,
    SEARCHING,
)
from benchmarks.language_models import DECODERS
from benchmarks.masks import MASKS
from benchmarks.results import Result, Results
from benchmarks.tensorrt import FORMATS, tools_for
from tests.judge import EXACT_DB

TITLES = {
    "lpconvert": "lpconvert",
    "runtime-ops": "lpconvert `--runtime-ops`",
    "lpconvert-dynamic": "lpconvert `--dynamic`",
    "ort-dynamic": "ORT dynamic",
    "ort-optimizer": "ORT's optimizer",
    "ort-static": "ORT static",
    "ort-every-op": "ORT every op",
    "onnxscript": "onnxscript",
    "nncf": "NNCF",
    "onnxconverter-common": "onnxconverter-common",
    "ort": "ORT's converter",
    "ort-int4": "ORT default",
    "ort-k-quant": "ORT `k_quant`",
    "lpconvert-int4": "lpconvert int4",
    "lpconvert-max-kl": "lpconvert int4, `--max-kl 0.05`",
    "lpconvert-no-search": "lpconvert int4, `--no-search`",
    "lpconvert-no-samples": "lpconvert int4, no samples",
    "lpconvert-int8": "lpconvert int8",
}
_ENGINE_TITLES = {
    "": "Original",
    "lpconvert": "lpconvert",
    "lpconvert-no-search": "lpconvert, no search",
    "modelopt": "Model-Optimizer",
}
_AGREEMENT_DB = 0.2
_ABSENT = "not run"
_INAPPLICABLE = {"error": "-"}
_ACCURACY = ("SQNR", "Left padding", "Holes")


def int8(results: Results) -> Iterator[str]:
    titles = [TITLES[tool] for tool in TOOLS["int8"]]
    rows = _by_model(results, "int8")
    yield "SQNR, speed-up over fp32, and size as a share of fp32's:"
    yield _table(
        ["Model", "Budget", *titles],
        ([name, f"{INT8_BUDGETS[name]} dB", *map(_int8_scores, row)] for name, row in rows.items()),
    )
    yield "![SQNR against speed-up, for each model and tool](images/int8.png)"
    yield "Share of the time that is spent outside integer kernels:"
    yield _table(
        ["Model", "lpconvert", "The fastest peer"],
        ([name, _outside(row[0]), _fastest_peer(row, titles)] for name, row in rows.items()),
    )
    yield "CPU time to quantize:"
    yield _table(
        ["Model", *titles, "lpconvert / NNCF"],
        (
            [name, *map(_seconds, row), _ratio(row[0], row[-1], "cpu_s")]
            for name, row in rows.items()
        ),
    )
    labelled = [
        [name, f"{scored[0]['fp32_label_accuracy']:.1%}", *map(_read_right, row)]
        for name, row in rows.items()
        if (scored := [x for x in row if x and "label_accuracy" in x])
    ]
    if labelled:
        yield "Text lines, or digits, read exactly as labelled:"
        yield _table(["Model", "fp32", *titles], labelled)
    yield from _agreement(rows)


def fp16(results: Results) -> Iterator[str]:
    rows = _by_model(results, "fp16")
    yield "SQNR, and size as a share of fp32's:"
    yield _table(
        ["Model", *(TITLES[tool] for tool in TOOLS["fp16"])],
        ([name, *map(_scores, row)] for name, row in rows.items()),
    )
    yield from _agreement(rows)


def transformers(results: Results) -> Iterator[str]:
    yield _table(
        ["Model", "Tool", "Float nodes", "Attentions fused", *_ACCURACY],
        (
            [name, TITLES[tool], *_nodes(result), *_accuracy(result)]
            for name, row in _by_model(results, "transformers").items()
            for tool, result in zip(TOOLS["transformers"], row, strict=True)
        ),
    )


def gpu(results: Results) -> Iterator[str]:
    runs = {name: run for name in MODELS if (run := results.get(name, "cuda"))}
    yield _table(
        ["Model", "Tool", "One sample", "A batch", *_ACCURACY],
        (
            [name, TITLES.get(tool, tool), *_times(result, run["batch"]), *_accuracy(result)]
            for name, run in runs.items()
            for tool, result in run["tools"].items()
        ),
    )
    yield f"GPU: {', '.join(sorted({run['gpu'] for run in runs.values()}))}."


def tensorrt(results: Results) -> Iterator[str]:
    header = ["Format", "Tool", "SQNR", "Top-1", "MB", "Layers", "Products", "Fused attention"]
    stored: list[Result] = []
    for name in FORMATS:
        row = {tool: results.get(name, tool) for tool in ("fp32", *tools_for(name))}
        if not any(row.values()):
            continue
        stored += filter(None, row.values())
        yield f"{name}:"
        yield _table([*header, "CPU time"], (_engine_row(*item) for item in row.items()))
        reasons = [
            "- {}, {}: `{}`".format(*_format_and_title(tool), result[key].replace("`", "'"))
            for tool, result in row.items()
            for key in ("error", "invalid", "unbuilt")
            if result and key in result
        ]
        if reasons:
            yield "\n".join(reasons)
    packages = {"builder": "TensorRT for RTX", "modelopt": "Model-Optimizer"}
    versions = {f"{title} {x[key]}" for key, title in packages.items() for x in stored if key in x}
    yield f"No engine was run. Versions: {', '.join(sorted(versions))}."


def fusion(results: Results) -> Iterator[str]:
    rows = _by_model(results, "fusion")
    yield _table(
        ["Model", "SQNR, speed-up and size after `lpconvert fuse`"],
        ([name, *map(_scores, row)] for name, row in rows.items()),
    )


def bf16(results: Results) -> Iterator[str]:
    if result := results.get("digits", "openvino"):
        yield f"```text\n{result['text']}\n```"


def decoders(results: Results) -> Iterator[str]:
    for name, tools in DECODERS.items():
        row = {tool: results.get(name, tool) for tool in tools}
        if sizes := [x["fp32_megabytes"] for x in row.values() if x and "kl" in x]:
            yield f"{name}, which is {sizes[0]:.0f} MB in fp32:"
        elif any(row.values()):
            yield f"{name}:"
        else:
            continue
        yield _table(
            ["Tool", "KL", "Top-1", "MB", "Prompt", "Token", "CPU time", "Peak memory"],
            ([TITLES[tool], *_next_token(result)] for tool, result in row.items()),
        )
    yield "![KL divergence against size, for each model and tool](images/int4.png)"


def billion(results: Results) -> Iterator[str]:
    if result := results.get("llama", "lpconvert"):
        fp32, peak = result["fp32_megabytes"], result["peak_mib"] * 2**20 / 1e6
        size = f"{result['megabytes']:,.0f} MB" if "megabytes" in result else "-"
        outcome = _failure(result) if "error" in result else "passed"
        yield _table(
            ["fp32", "int4", "Outcome", "CPU time", "Peak memory", "Peak memory / fp32"],
            [[f"{fp32:,.0f} MB", size, outcome, *_spent(result), f"{peak / fp32:.2f}"]],
        )


def cost(results: Results) -> Iterator[str]:
    yield "`fp16 --no-verify` on large weights:"
    files = {"external": "3 GB of external data", "inline": "400 MB in one file"}
    pairs = {
        title: (found["lpconvert"], found["ort"])
        for column, title in files.items()
        if (found := results.get("weights", column))
    }
    yield _table(
        ["Model", "lpconvert", TITLES["ort"], "CPU time ratio", "Memory ratio"],
        (
            [title, *map(_usage, pair), _ratio(*pair, "cpu_s"), _ratio(*pair, "peak_mib")]
            for title, pair in pairs.items()
        ),
    )
    yield "fp16 on many nodes, a tenth of them denied:"
    tools = {
        "no-verify": "`lpconvert fp16 --no-verify`",
        "verify": "`lpconvert fp16`",
        "ort": TITLES["ort"],
    }
    yield _by_nodes(results, "nodes", tools, NODE_COUNTS)
    yield f"With a search that must gain {SEARCH_GAIN_DB} dB:"
    tools = {command: f"`lpconvert {command}`" for command in SEARCHING}
    yield _by_nodes(results, "search", tools, SEARCH_NODE_COUNTS)
    yield "Growth in peak memory from {} samples to {}:".format(*SAMPLE_COUNTS)
    commands = ("calibrate", "quantize", "ort")
    yield _table(
        ["Method", "`lpconvert calibrate`", "`lpconvert quantize`", TITLES["ort-static"]],
        (
            [method, *(_growth(results.get("samples", f"{x}-{method}")) for x in commands)]
            for method in METHODS
        ),
    )


def _by_nodes(results: Results, row: str, tools: dict[str, str], counts: Sequence[int]) -> str:
    return _table(
        ["Tool", *(f"{count:,} nodes" for count in counts), "Growth in CPU time"],
        (
            [title, *map(_usage, found["runs"]), _ratio(*found["runs"][::-1], "cpu_s")]
            for column, title in tools.items()
            if (found := results.get(row, column))
        ),
    )


def is_unchanged(result: Result) -> bool:
    """Whether a quantizer found nothing to quantize."""
    return result["sqnr_db"] == EXACT_DB and not result["weights_8bit"]


def _by_model(results: Results, section: str) -> dict[str, list[Result | None]]:
    tools = TOOLS[section]
    return {
        name: [results.get(name, x) if applies(x, name) else _INAPPLICABLE for x in tools]
        for name in MODELS
        if any(results.get(name, x) for x in tools)
    }


def _agreement(rows: dict[str, list[Result | None]]) -> Iterator[str]:
    lines = []
    for name, (ours, *_) in rows.items():
        if ours and "sqnr_db" in ours and "compare_sqnr_db" in ours:
            judged, own = ours["sqnr_db"], ours["compare_sqnr_db"]
            agrees = own is not None and abs(own - judged) <= _AGREEMENT_DB
            shown = "failed" if own is None else f"{own:.1f} dB"
            lines.append([name, f"{judged:.1f} dB", shown, "yes" if agrees else "**no**"])
    if lines:
        yield "lpconvert's own measurement of its output, beside the judge's:"
        yield _table(["Model", "Judge", "`lpconvert compare`", f"Within {_AGREEMENT_DB} dB"], lines)


def _int8_scores(result: Result | None) -> str:
    has_scores = result is not None and "sqnr_db" in result
    return "unchanged" if has_scores and is_unchanged(result) else _scores(result)


def _scores(result: Result | None) -> str:
    if result is None or "sqnr_db" not in result:
        return _failure(result)
    speed = f" at {result['speedup']:.2f}x" if "speedup" in result else ""
    return f"{result['sqnr_db']:.1f} dB{speed}, {result['size_ratio']:.2f}"


def _outside(result: Result | None) -> str:
    if result is None or "sqnr_db" not in result:
        return _failure(result)
    return f"{result['outside']:.0%}" if "outside" in result else _ABSENT


def _fastest_peer(row: list[Result | None], titles: list[str]) -> str:
    peers = [
        (x["speedup"], f"{_outside(x)} ({title})")
        for x, title in zip(row, titles, strict=True)
        if x and "speedup" in x and not is_unchanged(x) and not title.startswith("lpconvert")
    ]
    return max(peers)[1] if peers else "-"


def _nodes(result: Result | None) -> list[str]:
    if result is None or "float_nodes" not in result:
        return ["-", "-"]
    fused = result["attentions"]
    return [str(result["float_nodes"]), f"{fused} of {fused + result['softmaxes']}"]


def _times(result: Result, batch: int) -> list[str]:
    if "ms" not in result:
        return ["-", "-"]
    return [f"{result['ms'][0]:.2f} ms", f"{result['ms'][1]:.2f} ms for {batch}"]


def _accuracy(result: Result | None) -> list[str]:
    if result is None or "sqnr_db" not in result:
        return [_failure(result), "-", "-"]
    return [
        "-" if key not in result else "invalid" if result[key] is None else f"{result[key]:.1f} dB"
        for key in ("sqnr_db", *MASKS)
    ]


def _format_and_title(tool: str) -> list[str]:
    maker, _, number_format = tool.rpartition("-")
    return [number_format, _ENGINE_TITLES[maker]]


def _engine_row(tool: str, result: Result | None) -> list[str]:
    if result is None or "megabytes" not in result:
        return [*_format_and_title(tool), _failure(result), *"-" * 6]
    accuracy, counts = ["invalid" if "invalid" in result else "-", "-"], ["not built", "-", "-"]
    if "sqnr_db" in result:
        outcome = f" ({_failure(result)})" if "error" in result else ""
        accuracy = [f"{result['sqnr_db']:.1f} dB{outcome}", f"{result['top1_agreement']:.1%}"]
    if "layers" in result:
        counts = [str(result["layers"]), *(_by_type(result[x]) for x in ("products", "attentions"))]
    seconds = f"{result['cpu_s']:.0f} s" if "cpu_s" in result else "-"
    return [*_format_and_title(tool), *accuracy, f"{result['megabytes']:.1f}", *counts, seconds]


def _by_type(counts: dict[str, int]) -> str:
    commonest_first = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return ", ".join(f"{count} {kind}" for kind, count in commonest_first) or "-"


def _next_token(result: Result | None) -> list[str]:
    if result is None or "kl" not in result:
        return [_failure(result), *"-" * 6]
    return [
        f"{result['kl']:.3f}" + (f" ({_failure(result)})" if "error" in result else ""),
        f"{result['top1']:.1%}",
        f"{result['megabytes']:.0f}",
        *(f"{result[key]:.2f}x" for key in ("prompt_speedup", "token_speedup")),
        *_spent(result),
    ]


def _spent(result: Result) -> list[str]:
    return [f"{result['cpu_s']:,.0f} s", f"{result['peak_mib']:,} MiB"]


def _read_right(result: Result | None) -> str:
    if result is None or "label_accuracy" not in result:
        return _failure(result)
    return f"{result['label_accuracy']:.1%}"


def _seconds(result: Result | None) -> str:
    return _failure(result) if result is None or "error" in result else f"{result['cpu_s']:.1f} s"


def _usage(result: Result) -> str:
    return _seconds(result) + ("" if "error" in result else f", {result['peak_mib']:,} MiB")


def _growth(result: Result | None) -> str:
    if result is None:
        return _ABSENT
    few, many = result["runs"]
    if failed := [run for run in (few, many) if "error" in run]:
        return _failure(failed[0])
    return f"{_ratio(many, few, 'peak_mib')} ({few['peak_mib']:,} to {many['peak_mib']:,} MiB)"


def _ratio(top: Result | None, bottom: Result | None, key: str) -> str:
    if top is None or bottom is None or "error" in top or "error" in bottom:
        return "none"
    return f"{top[key] / bottom[key]:.2f}"


def _failure(result: Result | None) -> str:
    if result is None:
        return _ABSENT
    if "invalid" in result:
        return "invalid"
    return "failed" if result["error"].startswith("exit") else result["error"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
