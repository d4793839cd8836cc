"""The command line: flags, results and exit codes. Only this and `display` print."""

import io
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.shell_completion import get_completion_class

from lpconvert.display import console, log, showing_progress
from lpconvert.errors import LpconvertError, describe_error
from lpconvert.flags import (
    Command,
    Program,
    conversion_flags,
    display_flags,
    given_options,
    model_argument,
)
from lpconvert.progress import reporting_to
from lpconvert.results import Report, RunReport, Status
from lpconvert.version import __version__

EXIT_MISSED, EXIT_ERROR, EXIT_INTERRUPTED = 1, 2, 130


@click.group(
    cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="lpconvert")
def main() -> None:
    """Convert ONNX models to fp16, bf16, int8, fp8 or int4, and show that they compute the same.

    Exit codes: 0 done, 1 the accuracy budget was missed, 2 an error.
    """
    # Redirected output may be in a code page, such as cp1252, that cannot spell every name.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _conversion(name: str, summary: str) -> None:
    @main.command(name, cls=Command, help=summary)
    @model_argument
    @conversion_flags(name)
    def command(model: str | None, as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
        with _guarded(quiet, verbose):
            from lpconvert.api import convert_model

            report = convert_model(name, model, given_options(flags))
        _finish(report, as_json, quiet, verbose)


_conversion("fp16", "Convert to float16. Writes MODEL.fp16.onnx and its report.")
_conversion("bf16", "Convert to bfloat16. Writes MODEL.bf16.onnx and its report.")
_conversion("quantize", "Quantize to int8, fp8 or int4. Writes MODEL.int8.onnx, and so on.")
_conversion("fuse", "Fuse recurrent layers and transformers, in fp32. Writes MODEL.fused.onnx.")


@main.command(cls=Command)
@model_argument
@conversion_flags("calibrate")
def calibrate(model: str | None, as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Collect int8 scales alone. Writes MODEL.scales.json."""
    with _guarded(quiet, verbose):
        from lpconvert import api
        from lpconvert.report import plain

        scales = api.calibrate(model, given_options(flags))
    if as_json:
        click.echo(json.dumps(scales.content, indent=2))
    elif not quiet:
        click.echo(plain(scales.summary))


@main.command(cls=Command)
@model_argument
@click.option("--low-only", is_flag=True, help="Show only ops that have a node below fp32.")
@conversion_flags("inspect")
def inspect(
    model: str | None, low_only: bool, as_json: bool, quiet: bool, verbose: bool, **flags: Any
) -> None:
    """Print the per-op precision table of any model."""
    with _guarded(quiet, verbose):
        from lpconvert.api import inspect_model

        report = inspect_model(model, **given_options(flags))
    _finish(report, as_json, quiet, verbose, low_only)


@main.command(cls=Command)
@click.argument("original", type=click.Path())
@click.argument("converted", type=click.Path())
@conversion_flags("compare")
def compare(
    original: str, converted: str, as_json: bool, quiet: bool, verbose: bool, **flags: Any
) -> None:
    """Measure and gate a model that any tool has converted."""
    with _guarded(quiet, verbose):
        from lpconvert.api import compare_models

        report = compare_models(original, converted, **given_options(flags))
    _finish(report, as_json, quiet, verbose)


@main.command()
@click.argument("file", type=click.Path(), default="lpconvert.yaml")
@click.option("--force", is_flag=True, help="Convert even the models that have not changed.")
@click.option("--plan", type=click.Path(), metavar="FOLDER", help="Replay the plans in here.")
@click.option("--save-plan", type=click.Path(), metavar="FOLDER", help="Write each plan in here.")
@click.option(
    "--report",
    type=click.Path(),
    metavar="FILE",
    multiple=True,
    help="Also write the summary as .json, .md or .xml (JUnit).",
)
@click.option("--dry-run", is_flag=True, help="Write nothing.")
@click.option("-j", "--jobs", default="1", metavar="N", help="Convert this many models at once.")
@click.option("--scheduler", metavar="ADDRESS", help="Convert the models on this Dask cluster.")
@display_flags
def run(file: str, as_json: bool, quiet: bool, verbose: bool, **flags: Any) -> None:
    """Convert every model that a job file lists. The default FILE is lpconvert.yaml."""
    with _guarded(quiet, verbose):
        from lpconvert.api import run_jobs

        outcome = run_jobs(file, **flags)
    with _guarded(quiet=True, verbose=verbose):
        _summarise(outcome, as_json, quiet, verbose)
    sys.exit(outcome.exit_code)


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and flags in a shell.

    \b
    bash, zsh:  eval "$(lpconvert completion bash)"
    fish:       lpconvert completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(main, {}, "lpconvert", "_LPCONVERT_COMPLETE").source())


def _summarise(outcome: RunReport, as_json: bool, quiet: bool, verbose: bool) -> None:
    from lpconvert.jobs import github, summary

    if as_json:
        click.echo(summary.to_json(outcome).rstrip())
    elif not quiet:
        console().print(summary.terminal(outcome))
    for job in outcome.jobs:
        for line in job.trace.splitlines() if verbose else ():
            log(line)
        if job.problems:
            word = "Error" if job.status is Status.ERROR else "Failed"
            log(f"{word}: {summary.label(job)}: {summary.problem(job)}")
    for command in github.annotations(outcome):
        click.echo(command, err=as_json)  # GitHub reads both streams
    try:
        github.append_summary(outcome)
    except LpconvertError as error:
        log(f"Warning: {error}")


def _finish(
    report: Report, as_json: bool, quiet: bool, verbose: bool, low_only: bool = False
) -> None:
    with _guarded(quiet=True, verbose=verbose):
        from lpconvert.report import terminal, to_json

        if as_json:
            click.echo(to_json(report).rstrip())
        elif not quiet:
            console().print(terminal(report, low_only=low_only, verbose=verbose))
    if report.passed is False:
        failures = [check.detail for check in report.checks if not check.passed]
        log(f"Failed: {' '.join(failures[:3])}")
        sys.exit(EXIT_MISSED)


@contextmanager
def _guarded(quiet: bool, verbose: bool) -> Iterator[None]:
    """Show progress, and turn any failure into a short message and an exit code."""
    try:
        with showing_progress(quiet) as listener, reporting_to(listener):
            yield
    except KeyboardInterrupt as interrupt:
        log(f"Interrupted. {interrupt}".rstrip())
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        raise  # click ends quietly when the reader has gone
    except Exception as error:
        if verbose:
            for line in traceback.format_exc().splitlines():
                log(line)
        log(f"Error: {describe_error(error)}")
        sys.exit(EXIT_ERROR)
