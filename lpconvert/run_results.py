"""What `lpconvert run` did, as data. Field names are JSON keys, so none is renamed or removed."""

from dataclasses import dataclass, field
from enum import StrEnum

RUN_SCHEMA_VERSION = 1


class Status(StrEnum):
    CONVERTED = "converted"
    SKIPPED = "skipped"
    FAILED = "failed"
    ERROR = "error"


_EXIT_CODES = {Status.FAILED: 1, Status.ERROR: 2}


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """One model in one precision. A skipped job has the figures of the run that converted it."""

    model: str
    precision: str
    status: Status
    passed: bool | None = None
    """None if nothing was gated."""
    output: str | None = None
    report: str | None = None
    """The path of its JSON report."""
    size_ratio: float | None = None
    sqnr_db: float | None = None
    """Of the worst output."""
    measured_on: str = "none"
    problems: list[str] = field(default_factory=list)
    """The error, or each limit that was missed."""
    warnings: list[str] = field(default_factory=list)
    trace: str = field(default="", repr=False, compare=False)
    """For debugging, and in no report."""


@dataclass(frozen=True, kw_only=True)
class RunReport:
    schema_version: int = RUN_SCHEMA_VERSION
    jobs: list[JobResult]
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> int:
        """The worst of the jobs' codes: 2 after an error, 1 after a missed budget, else 0."""
        return max((_EXIT_CODES.get(job.status, 0) for job in self.jobs), default=0)
