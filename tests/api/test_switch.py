"""`compat.install()` and `ort exec`, each in a process of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.systems import needs_links
from tests.support.text_models import parse

RUN = """
import sys, numpy as np
import onnxruntime

def run(providers=("CPUExecutionProvider",), path="model.onnx"):
    session = onnxruntime.InferenceSession(path, providers=providers)
    assert type(session).__module__.startswith("ort_core")
    assert all(m.__file__.endswith(".py") for n, m in sys.modules.items() if "pybind11_st" in n)
    return session.run(None, {"x": np.ones((1, 2), np.float32)})[0].round().tolist()
"""
INSTALL = "import ort_core\nort_core.compat.install()\n"
EXEC = ["-m", "ort_core", "exec"]


@pytest.fixture
def python(tmp_path):
    text = "g (float[1, 2] x) => (float[1, 1] y) { y = MatMul(x, w) }"
    onnx.save(parse(text, w=np.array([[1], [2]], np.float32)), tmp_path / "model.onnx")

    def run(*parts, command=("script.py",), status=0):
        (tmp_path / "script.py").write_text("".join(map(textwrap.dedent, parts)))
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_the_package_and_its_submodules_are_this_runtime(python):
    checks = """
        ort_core.compat.install()
        import onnxruntime.backend
        from onnxruntime.capi._pybind_state import SessionOptions
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        from onnxruntime.transformers.io_binding_helper import TypeHelper
        assert SessionOptions is ort_core.SessionOptions
        assert InvalidArgument is ort_core.errors.InvalidArgument
        assert InferenceSession is onnxruntime.InferenceSession
        assert onnxruntime.backend.supports_device("CPU")
        assert TypeHelper.get_io_numpy_type_map(InferenceSession("model.onnx"))["y"] is np.float32
        print(run())
    """
    assert python(INSTALL, RUN, checks).stdout == "[[3.0]]\n"


@needs_links
def test_the_real_package_need_not_be_installed(python, tmp_path):
    packages, others = Path(np.__file__).parents[1], tmp_path / "others"
    others.mkdir()
    for entry in packages.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (others / entry.name).symlink_to(entry)
    hide = f"""
        import importlib.metadata, importlib.util, sys
        sys.path[sys.path.index({str(packages)!r})] = {str(others)!r}
        assert importlib.util.find_spec("onnxruntime") is None
    """
    checks = """
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert tuple(map(int, onnxruntime.__version__.split("."))) > (1, 20)
        print(run())
    """
    assert python(hide, INSTALL, RUN, checks).stdout == "[[3.0]]\n"


def test_it_is_too_late_once_the_real_one_is_imported(python):
    assert "has been imported already" in python("import onnxruntime\n", INSTALL, status=1).stderr


def test_what_cannot_be_had_is_a_warning_only_through_the_switch(python):
    checks = """
        print(run(["DmlExecutionProvider"]), run([("CPUExecutionProvider", {"speed": 9})]))
        ort_core.InferenceSession("model.onnx", providers=["DmlExecutionProvider"])
    """
    done = python(INSTALL, RUN, checks, status=1)
    assert done.stdout == "[[3.0]] [[3.0]]\n"
    assert "script.py:8: ProviderWarning: provider 'DmlExecutionProvider'" in done.stderr
    assert "ProviderWarning: provider 'cpu' has no options ['speed']" in done.stderr
    assert "ProviderUnavailableError" in done.stderr.splitlines()[-1]


def test_workers_of_multiprocessing_are_switched_too(python, tmp_path):
    (tmp_path / "library.py").write_text(RUN)
    main = """
        if __name__ == "__main__":
            import multiprocessing, ort_core
            ort_core.compat.install()
            import library
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(library.run))
    """
    assert python(main).stdout == "[[3.0]]\n"


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_exec_leaves_a_program_its_arguments_and_status(python, program):
    main = """
        import subprocess, sys
        ask = "import onnxruntime; print(ascii(onnxruntime.__file__))"
        child = subprocess.check_output([sys.executable, "-c", ask])
        print(__name__, sys.argv[1:], run(), b"ort_core" in child)
        sys.exit(7)
    """
    arguments = ["--help", "-m", "--", "a b"]
    done = python(RUN, main, command=[*EXEC, *program, *arguments], status=7)
    assert done.stdout == f"__main__ {arguments} [[3.0]] True\n"


def test_exec_names_a_script_that_is_not_there(python):
    stderr = python(command=[*EXEC, "absent.py"], status=2).stderr
    assert "absent.py" in stderr and "Traceback" not in stderr


def test_the_real_package_s_quantizer_works_on_top_of_this_runtime(python):
    main = """
        from onnxruntime.quantization import CalibrationDataReader, quantize_static

        class Reader(CalibrationDataReader):
            samples = iter([{"x": np.ones((1, 2), np.float32)}])

            def get_next(self):
                return next(self.samples, None)

        quantize_static("model.onnx", "small.onnx", Reader())
        print(run(path="small.onnx"))
    """
    assert python(INSTALL, RUN, main).stdout == "[[3.0]]\n"


INNER = """
    import numpy as np, onnx, onnxruntime
    from onnxruntime.backend.backend import OnnxRuntimeBackend
    from onnxruntime.backend.backend_rep import OnnxRuntimeBackendRep
    from onnxruntime.capi import _pybind_state as C, build_and_package_info
    from onnxruntime.capi.onnxruntime_inference_collection import get_ort_device_type
    from onnxruntime.capi.onnxruntime_pybind11_state import OrtDevice, OrtValueVector

    x, model = np.ones((1, 2), np.float32), onnx.load("model.onnx")
    prepared = OnnxRuntimeBackend.prepare(model, None, intra_op_num_threads=1)
    print(isinstance(prepared, OnnxRuntimeBackendRep), prepared.run(x)[0])
    print(OnnxRuntimeBackend.is_opset_supported(model))
    print(onnxruntime.backend.backend.run(model, x)[0])
    print(build_and_package_info.package_name, get_ort_device_type("cuda"))
    for kind in OrtDevice.cpu(), OrtDevice.cuda(), OrtDevice.cann(), OrtDevice.gpu():
        device = onnxruntime.OrtDevice(OrtDevice(kind, OrtDevice.default_memory(), kind))
        print(kind, device.device_type(), device.device_id(), int(device.device_mem_type()))
    print([onnxruntime.OrtDevice.make(name, 0).device_vendor_id() for name in ("cpu", "cuda")])

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    print(session._inputs_meta[0].name, session._outputs_meta[0].name)
    print(session._model_meta.graph_name)
    host = onnxruntime.OrtDevice.make("cpu", 0)._get_c_device()
    for push in (
        lambda feeds: feeds.push_back(C.OrtValue.ortvalue_from_numpy(x, host)),
        lambda feeds: feeds.push_back(x.__dlpack__()),
        lambda feeds: feeds.push_back_batch([x], [x.ctypes.data], [x.dtype], [x.shape], [host]),
    ):
        feeds, fetches = OrtValueVector(), OrtValueVector()
        feeds.reserve(1), push(feeds)
        session.run_with_ortvaluevector(C.RunOptions(), ["x"], feeds, ["y"], fetches, [host])
        print(len(fetches), fetches.element_type_at(0), onnxruntime.OrtValue(fetches[0]).numpy())
    print([value.numpy() for value in fetches.to_dlpacks(onnxruntime.OrtValue.from_dlpack)])

    binding = session.io_binding()
    binding._iobinding.bind_ortvalue_input("x", onnxruntime.OrtValue.from_dlpack(x)._ortvalue)
    binding._iobinding.bind_output("y", host)
    session.run_with_iobinding(binding)
    outputs = binding.get_outputs_as_ortvaluevector()
    print(type(outputs) is OrtValueVector, C.OrtValue.from_dlpack(outputs.dlpack_at(0)).numpy())
"""


def test_programs_that_reach_into_onnxruntime_s_modules_see_the_same(python):
    assert python(INSTALL, INNER).stdout == python(INNER).stdout


@pytest.mark.full
def test_torch_runs_its_exported_program_with_a_bfloat16_output(python):
    main = """
        import torch

        class Halve(torch.nn.Module):
            def forward(self, x, y):
                return (x / 2).to(torch.bfloat16), y.float()

        inputs = torch.tensor([1.0, 3.01]), torch.tensor([0.3], dtype=torch.bfloat16)
        program = torch.onnx.export(Halve().eval(), inputs, dynamo=True, verbose=False)
        torch.testing.assert_close(program(*inputs), Halve()(*inputs), rtol=0, atol=0)
        kept = [program._inference_session]
        print(type(kept[0]).__module__)
    """
    done = python(INSTALL, main)
    assert done.stdout == "ort_core.compat.session\n" and "Exception ignored" not in done.stderr


@pytest.mark.parametrize(
    "holder",
    [
        "np.kept = kept, list(sys.modules.values())",
        pytest.param("import torch", marks=pytest.mark.full),
    ],
)
def test_a_session_that_outlives_the_modules_goes_in_silence(python, holder):
    main = f"""
        import sys, numpy as np, ort_core
        kept = [ort_core.InferenceSession("model.onnx", providers=["cpu"])]
        kept += kept[0].run(None, {{"x": [[1, 2]]}})
        {holder}
    """
    assert python(main).stderr == ""
