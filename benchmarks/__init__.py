"""lpconvert beside its peers. `python -m benchmarks --help` lists the sections."""

import os

# Every benchmark process, and each one that it starts, sends no telemetry and uses one thread.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
