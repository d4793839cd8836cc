"""`lpconvert run`: many conversions from one file.

job_file   reads the file into entries
expand     turns entries into jobs, one for each model and precision
stamps     remembers what an output was made from, so that its job can be skipped
runner     runs the jobs
summary, github   tell people what happened
"""

from lpconvert.jobs.expand import Flags
from lpconvert.jobs.runner import run_file

__all__ = ["Flags", "run_file"]
