"""The provider beside PyTorch at equal precision, with inputs and outputs on the GPU.

`benchmark.py FILE` writes JSON after every figure, and does the slow `torch.compile` last, so a run
that is cut short keeps the rest. With `--rehearse`, small models run on the CPU, as a test.
"""

import functools
import json
import os
import statistics
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import architectures
import torch

import ort_core

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
TARGETS = {1: 0.5, 32: 1.0}
"""For each batch size, the most time that is wanted, as a fraction of PyTorch eager's."""
TOLERANCES = {torch.float32: 2e-2, torch.float16: 5e-2}


@torch.no_grad()
def milliseconds(function):
    """The median. Each call is waited for, as a session's run is."""
    times = []
    while len(times) < 8 or (sum(times[3:]) < 0.3 and not REHEARSAL):
        start = time.perf_counter()
        function()
        if not REHEARSAL:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])


def bound(session, inputs):
    """A function that runs the session on torch's own memory, and that function's first result."""
    binding = session.io_binding()
    for name, tensor in inputs.items():
        dtype = tensor[:0].cpu().numpy().dtype.type
        binding.bind_input(name, DEVICE, 0, dtype, tuple(tensor.shape), tensor.data_ptr())

    def run():
        binding.bind_output("result", DEVICE)
        session.run_with_iobinding(binding)

    binding.synchronize_inputs()
    run()
    return run, torch.from_numpy(binding.get_outputs()[0].numpy())


def sessions(model):
    start = functools.partial(ort_core.InferenceSession, model)
    yield "ort-core", start(providers=[DEVICE])
    if REHEARSAL:
        return
    yield "ort-core without libraries", start(providers=[("cuda", {"use_libraries": False})])
    try:
        import onnxruntime
    except ImportError:
        return
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        yield (
            "onnxruntime",
            onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"]),
        )


def main(path):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    gpu = "none" if REHEARSAL else torch.cuda.get_device_name()
    report, later, wrong = {"format": 1, "gpu": gpu, "torch": torch.__version__, "rows": []}, [], []

    def record(row, runtime, function, **others):
        time_ms = milliseconds(function)
        ratio = time_ms / row.setdefault("eager_ms", time_ms)
        report["rows"].append({**row, "runtime": runtime, "ms": time_ms, **others})
        Path(path).write_text(json.dumps(report, indent=1))
        missed = runtime == "ort-core" and ratio > TARGETS[row["batch"]]
        if runtime != "torch eager":
            label = f"{row['model']} {row['dtype']} x{row['batch']} {runtime}"
            print(f"{label}: {time_ms:.3f} ms, {ratio:.2f} of eager{' (missed)' * missed}")

    for name in architectures.NAMES:
        for dtype in [torch.float32] if REHEARSAL else TOLERANCES:
            module, make_inputs = architectures.build(name, small=REHEARSAL)
            module = module.to(DEVICE, dtype)
            batches = {
                batch: {
                    key: x.to(DEVICE, dtype if x.is_floating_point() else x.dtype)
                    for key, x in make_inputs(batch).items()
                }
                for batch in (2, *TARGETS)
            }
            running = dict(sessions(architectures.export(module, batches.pop(2))))
            for batch, inputs in batches.items():
                row = {"model": name, "dtype": str(dtype).removeprefix("torch."), "batch": batch}
                record(row, "torch eager", functools.partial(module, *inputs.values()))
                with torch.no_grad():
                    expected = module(*inputs.values()).float()
                for runtime, session in running.items():
                    run, result = bound(session, inputs)
                    error = float((result.to(DEVICE) - expected).abs().max() / expected.abs().max())
                    record(row, runtime, run, error=error)
                    if not error <= TOLERANCES[dtype]:
                        wrong.append(f"{runtime} is off by {error:.3g} on {row}")
                        print(wrong[-1])
                later.append((row, module, inputs))

    deadline = time.monotonic() + float(os.environ.get("ORT_CUDA_COMPILE_SECONDS", 60))
    later.sort(key=lambda item: (item[0]["batch"], item[0]["dtype"]))
    for index, (row, module, inputs) in enumerate([] if REHEARSAL else later):
        if time.monotonic() > deadline:
            print(f"torch.compile: no time for the last {len(later) - index} of {len(later)} cases")
            break
        torch.compiler.reset()
        compiled = torch.compile(module, dynamic=False)
        record(row, "torch.compile", functools.partial(compiled, *inputs.values()))
    sys.exit("\n".join(wrong) or 0)


if __name__ == "__main__":
    main(sys.argv[1])
