"""The stages of check.sh: `stages.py FOLDER [STAGE...]`. Each leaves a log in the folder."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
EXACT = ["env", "ORT_CUDA_EXACT_MEMORY=1"]


def sanitized(tool):
    # It watches the driver calls too, where a probe that is meant to fail would count as an error.
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    return [*EXACT, *sanitizer, "--report-api-errors=no", *PYTEST, "on_device/check_kernels.py"]


def conformance():
    """In several processes, since most of its time goes to compiling small kernels."""
    from ort_provider_cuda.operators.registry import DOMAIN, registry

    names = ["lifecycle", *sorted({item.op_type for item in registry if item.domain != DOMAIN})]
    command = [sys.executable, "-m", "ort_core", "conform", "cuda,use_tf32=0", "--timeout=200"]
    count = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    return [[*command, *(f"--operator={name}" for name in names[i::count])] for i in range(count)]


def run(command, seconds):
    """Whether it passed, and what it wrote, also if it had to be stopped."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + f"\nstopped after {seconds:.0f} s\n"
    return process.returncode == 0, output


def main(folder, *chosen):
    deadline = time.monotonic() + float(os.environ.get("ORT_CUDA_CHECK_SECONDS", 500))
    checks = {
        "tests": [[*PYTEST, *map(str, sorted(Path("on_device").glob("check_*.py")))]],
        "conformance": conformance(),
        "sanitizer": [sanitized("memcheck"), sanitized("racecheck")],
    }
    timed = {
        "benchmark": [[sys.executable, "hardware/benchmark.py", Path(folder, "benchmark.json")]]
    }
    if unknown := set(chosen) - {*checks, *timed}:
        sys.exit(f"no stage {', '.join(unknown)}; choose from {', '.join([*checks, *timed])}")
    failed = []
    # The checks run together. The benchmark has the GPU to itself, and at least half of the time.
    for stages, share in ((checks, 0.5 if not chosen or "benchmark" in chosen else 1), (timed, 1)):
        seconds = (deadline - time.monotonic()) * share
        with ThreadPoolExecutor(16) as threads:
            started = {
                name: [threads.submit(run, command, seconds) for command in commands]
                for name, commands in stages.items()
                if not chosen or name in chosen
            }
        for name, jobs in started.items():
            verdicts, outputs = zip(*(job.result() for job in jobs), strict=True)
            Path(folder, f"{name}.log").write_text(log := "\n".join(outputs))
            print(f"== {name}: {'passed' if all(verdicts) else 'FAILED'}")
            print(log[-4000 if name == "benchmark" else -1500 if not all(verdicts) else -200 :])
            failed += [] if all(verdicts) else [name]
    sys.exit(f"failed: {', '.join(failed)}; the logs are in {folder}" if failed else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
