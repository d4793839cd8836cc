"""Run every job that is out of date, and go on past those that fail."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lpconvert.cluster import open_executor
from lpconvert.commands.convert import convert
from lpconvert.commands.destinations import check_destinations
from lpconvert.errors import ConfigError, ResourceError, describe_error
from lpconvert.jobs.expand import Flags, Job, check_collisions, plan_jobs
from lpconvert.jobs.job_file import read_job_file
from lpconvert.jobs.stamps import Fingerprints, previous_report, write_stamp
from lpconvert.jobs.summary import RENDERERS, label
from lpconvert.model_io import write_text
from lpconvert.progress import (
    Count,
    Event,
    JobEnded,
    advance,
    current_listener,
    in_job,
    reporting_to,
    stage,
    tell,
    track,
)
from lpconvert.report.summary import failures
from lpconvert.results import JobResult, Report, RunReport, Status, judged, judged_logits
from lpconvert.version import versions

_CONVERTING = "Converting"


def run_file(
    file: Path,
    flags: Flags,
    *,
    force: bool,
    workers: int,
    scheduler: str | None,
    summaries: Sequence[Path],
) -> RunReport:
    if scheduler is not None:  # the cluster's workers have working directories of their own
        file = file.absolute()
        folders = [x and x.absolute() for x in (flags.plan_folder, flags.save_plan_folder)]
        flags = replace(flags, plan_folder=folders[0], save_plan_folder=folders[1])
    jobs = plan_jobs(read_job_file(file), file, flags)
    check_collisions(jobs, file, summaries)
    _check_summaries(summaries)
    results: dict[int, JobResult] = {}
    pending: dict[int, tuple[Job, str | None]] = {}
    fingerprints = Fingerprints()
    for place, job in track(enumerate(jobs), "Looking for changes", len(jobs)):
        if (problem := job.error or _missing_dependency(job)) is not None:
            results[place] = _error(job, problem)
            continue
        fingerprint = fingerprints.of(job)
        if fingerprint and not force and (report := previous_report(job, fingerprint)):
            results[place] = _outcome(job, report, Status.SKIPPED)
        else:
            pending[place] = job, fingerprint
    if pending:
        workers = min(workers, len(pending))
        with _counting_jobs(len(pending)), open_executor(workers, scheduler) as executor:
            in_worker = workers > 1 or scheduler is not None
            outcomes = executor.map(_run_job, in_worker, list(pending.values()), _lost)
            results |= zip(pending, outcomes, strict=True)
    run = RunReport(jobs=[results[place] for place in range(len(jobs))], versions=versions())
    for path in () if flags.dry_run else summaries:
        write_text(path, RENDERERS[path.suffix.lower()](run))
    return run


@contextmanager
def _counting_jobs(total: int) -> Iterator[None]:
    """Count jobs as they end. Their results come in order, so one long job holds back the rest."""
    listener, ended = current_listener(), set[str]()

    def pass_on(event: Event) -> None:
        assert listener is not None
        listener(event)
        if isinstance(event, JobEnded):
            ended.add(event.job)  # it may run again, if a worker beside it dies
            listener(Count(_CONVERTING, len(ended), total))

    with stage(_CONVERTING), reporting_to(pass_on if listener else None):
        advance(_CONVERTING, 0, total)
        yield


def _check_summaries(paths: Sequence[Path]) -> None:
    for path in paths:
        if path.suffix.lower() not in RENDERERS:
            raise ConfigError(
                f"a run's --report must end in {', '.join(RENDERERS)}, not {path.name!r}. "
                "For a report on each model, set 'report' in the job file."
            )
    check_destinations(paths, [])


def _missing_dependency(job: Job) -> str | None:
    missing = [path for path in job.depends_on if not path.exists()]
    return f"'depends_on' names {missing[0]}, which does not exist." if missing else None


def _run_job(in_worker: bool, task: tuple[Job, str | None]) -> JobResult:
    with in_job(label(task[0])):
        return _announced(_convert_job(*task, in_worker))


def _announced(result: JobResult) -> JobResult:
    tell(JobEnded(label(result), result.status))
    return result


def _convert_job(job: Job, fingerprint: str | None, in_worker: bool) -> JobResult:
    settings = job.config.settings
    if in_worker:  # which starts no workers of its own
        settings = replace(settings, jobs=1, scheduler=None)
    try:
        report = convert(job.command, job.model, replace(job.config, settings=settings))
        if report.passed is False:
            return _outcome(job, report, Status.FAILED)
        if report.written and fingerprint is not None:
            write_stamp(job, fingerprint)
    except Exception as error:
        return _error(job, describe_error(error), traceback.format_exc())
    return _outcome(job, report, Status.CONVERTED)


def _lost(task: tuple[Job, str | None], error: ResourceError) -> JobResult:
    return _announced(_error(task[0], str(error)))


def _error(job: Job, message: str, trace: str = "") -> JobResult:
    return JobResult(
        model=str(job.model),
        precision=job.precision,
        status=Status.ERROR,
        problems=[message],
        trace=trace,
    )


def _outcome(job: Job, report: Report, status: Status) -> JobResult:
    to, failed = job.destination, status is Status.FAILED
    has_files = status is Status.SKIPPED or not job.config.settings.dry_run
    return JobResult(
        model=str(job.model),
        precision=job.precision,
        status=status,
        passed=report.passed,
        output=str(to.failed_model if failed else to.model) if report.written else None,
        report=str(to.failed_report if failed else to.report) if has_files else None,
        size_ratio=report.size_ratio,
        sqnr_db=min(
            (x.sqnr_db for x in judged(report.outputs) if x.sqnr_db is not None), default=None
        ),
        kl=logits.kl if (logits := judged_logits(report.outputs)) else None,
        speedup=report.measured.speedup,
        measured_on=report.measured.data,
        problems=failures(report),
        warnings=report.warnings,
    )
