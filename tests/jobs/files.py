"""Job files from Python values."""

import yaml

from tests.cli.project import report_of, write


def job_file(*models, at="lpconvert.yaml", **defaults):
    return write(at, yaml.safe_dump({"version": 1, "defaults": defaults, "models": list(models)}))


def statuses(flags="", code=0):
    return [job["status"] for job in report_of(f"run {flags}", code=code)["jobs"]]
