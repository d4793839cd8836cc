"""Measure lpconvert beside its peers, and write the results into docs/benchmarks.md."""

import argparse
import compileall
import functools
import subprocess
import sys
from pathlib import Path

from benchmarks import conversions, cost, gpu, language_models, tables, tensorrt
from benchmarks.corpus import FUSABLE, MODELS, TRANSFORMERS, CorpusModel
from benchmarks.language_models import DECODERS
from benchmarks.plot import plot_int4, plot_int8
from benchmarks.process import ROOT
from benchmarks.results import FAMILIES, Results

PAGE = ROOT / "docs" / "benchmarks.md"
MEASURED = (
    "int8",
    "fp16",
    "transformers",
    "gpu",
    "tensorrt",
    "fusion",
    "bf16",
    "decoders",
    "billion",
    "cost",
)
SECTIONS = (*MEASURED, "docs")
SUBSETS = {
    "transformers": TRANSFORMERS,
    "gpu": TRANSFORMERS,
    "tensorrt": tensorrt.FORMATS,
    "fusion": FUSABLE,
    "decoders": DECODERS,
}


def main() -> None:
    args = _parse_arguments()
    cache = args.cache.expanduser().resolve()
    corpus = (args.corpus or cache / "corpus").expanduser().resolve()
    # As pip did for the peers: otherwise lpconvert's time may include compiling its source.
    compileall.compile_dir(ROOT / "lpconvert", quiet=1)
    for section in args.sections or SECTIONS:
        results = Results(cache / "results" / section, args.redo)
        if section == "docs":
            _publish(cache / "results")
        elif section == "cost":
            cost.measure(results)
        elif section == "billion":
            language_models.measure_large(results)
        elif section == "bf16":
            results.ensure("digits", "openvino", _run_openvino)
        elif section == "gpu" and not gpu.is_present():
            print("gpu: skipped, as ONNX Runtime cannot start its CUDA provider here")
        else:
            for name in (x for x in args.models if x in SUBSETS.get(section, MODELS)):
                model = CorpusModel(corpus, name)
                if section == "gpu":
                    results.ensure(name, "cuda", functools.partial(gpu.measure, model))
                elif section == "tensorrt":
                    tensorrt.measure(model, results, args.tools, args.keep)
                elif section == "decoders":
                    language_models.measure(model, results, args.tools)
                else:
                    conversions.measure(section, model, results, args.tools, compare=args.compare)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (default: all)")
    models = (*MODELS, *DECODERS)
    add("--models", nargs="+", choices=models, default=models, metavar="NAME", help="%(choices)s")
    tools = sorted(
        set(FAMILIES).union(language_models.TOOLS, tensorrt.TOOLS, *conversions.TOOLS.values())
    )
    add("--tools", nargs="+", choices=tools, default=(), metavar="NAME", help="%(choices)s")
    add("--cache", type=Path, default="~/.cache/lpconvert-bench", help="default: %(default)s")
    add("--corpus", type=Path, help="where the models are, or are built (default: CACHE/corpus)")
    add("--compare", action="store_true", help="also check `lpconvert compare` against the judge")
    add("--keep", type=Path, metavar="FOLDER", help="keep the tensorrt section's files there")
    add("--redo", nargs="+", default=(), metavar="NAME", help="models, tools or `all` to run again")
    args = parser.parse_args()
    if unknown := [section for section in args.sections if section not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; choose from {', '.join(SECTIONS)}")
    return args


def _run_openvino() -> dict[str, str]:
    script = Path(__file__).with_name("openvino_bf16.py")
    done = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=True)
    return {"text": done.stdout.strip()}


def _publish(folder: Path) -> None:
    """Rewrite the page between each section's markers. One without results stays as it is."""
    page = PAGE.read_text(encoding="utf-8")
    for section in MEASURED:
        results = Results(folder / section)
        if not (machines := results.machines()):
            continue
        if section == "int8":
            plot_int8(results, PAGE.parent / "images" / "int8.png")
        elif section == "decoders":
            plot_int4(results, PAGE.parent / "images" / "int4.png")
        blocks = [*getattr(tables, section)(results), *(f"Measured on {x}." for x in machines)]
        start, end = f"<!-- {section}:start -->", f"<!-- {section}:end -->"
        page = "\n\n".join([page.partition(start)[0] + start, *blocks, end + page.split(end)[1]])
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
