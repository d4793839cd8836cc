"""Run a command and measure its CPU time and peak memory.

A child's peak memory starts at its parent's, so this file, run as a script, is a small parent.
"""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CPU_LIMIT_S = 900


def lpconvert(
    *arguments: object, keep_stdout: bool = False, cpu_limit_s: int = CPU_LIMIT_S
) -> dict[str, Any]:
    result = _measure([Path(sys.executable).with_name("lpconvert"), *arguments], cpu_limit_s)
    return result if keep_stdout else _without_stdout(result)


def peer(
    name: str, *arguments: object, cpu_limit_s: int = CPU_LIMIT_S, python: str = sys.executable
) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.peers", name, *arguments]
    return _without_stdout(_measure(command, cpu_limit_s))


def _without_stdout(result: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key != "stdout"}


def _measure(command: list[object], cpu_limit_s: int) -> dict[str, Any]:
    """`cpu_s`, `peak_mib` and `stdout`, with `error` if the command failed."""
    launcher = [sys.executable, "-S", __file__, *map(str, [cpu_limit_s, *command])]
    done = subprocess.run(launcher, capture_output=True, text=True, check=True, cwd=ROOT)
    return json.loads(done.stdout)


def _launch(command: list[str], cpu_limit_s: int) -> dict[str, Any]:
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_limit_s, cpu_limit_s + 5))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    done = subprocess.run(command, capture_output=True, text=True)
    result: dict[str, Any] = {"stdout": done.stdout}
    if done.returncode == -signal.SIGXCPU:
        result["error"] = f"stopped after {cpu_limit_s} s"
    elif done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        result["error"] = f"exit {done.returncode}: {last_line[:200]}"
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result | {
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_mib": round(peak_bytes / 2**20),
    }


if __name__ == "__main__":
    print(json.dumps(_launch(sys.argv[2:], int(sys.argv[1]))))
