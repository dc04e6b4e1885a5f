"""The provider with no GPU, against TensorRT 11's bindings, and behind the double."""

import ast
import importlib.util
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from plugins.tensorrt.tests import double
from tests.support.compilers import builds_in_new_process, python, refusal

HERE = Path(__file__).parent
PACKAGE = HERE.parent / "ort_provider_tensorrt"
# Each public member of the classes that the provider meets, with its signatures if it has any.
DESCRIBE = """if True:
    import importlib, json, sys
    from plugins.tensorrt.tests.double.signatures import signatures
    trt = importlib.import_module(sys.argv[1])
    classes = '''Builder BuilderFlag DataType ExecutionContextAllocationStrategy IBuilderConfig
        ICudaEngine IExecutionContext INetworkDefinition IOptimizationProfile ITensor ITimingCache
        MemoryPoolType NetworkDefinitionCreationFlag OnnxParser ParserError Runtime
        TensorLocation'''
    members = {name: [] for name in dir(trt)}
    for owner in classes.split():
        for name in dir(getattr(trt, owner)):
            members[f"{owner}.{name}"] = signatures(getattr(getattr(trt, owner), name))
    print(json.dumps(members))
"""


@pytest.mark.full
def test_the_device_suite_passes_on_the_double():
    python("-m", "pytest", "-q", "-m", "not long", HERE / "on_device", env=double.environment())


@pytest.mark.long
def test_the_long_device_suite_passes_on_the_double():
    python("-m", "pytest", "-q", "-m", "long", HERE / "on_device", env=double.environment())


@pytest.mark.full
def test_tensorrt_11_has_everything_that_is_used_with_the_same_signatures(tmp_path):
    # Its bindings can be imported over libraries of empty functions, since none is called.
    (folder,) = importlib.util.find_spec("tensorrt_bindings").submodule_search_locations
    symbols = subprocess.check_output(["nm", "-Du", f"{folder}/tensorrt.so"], text=True)
    wanted = [name for name in re.findall(r" U (\w+)$", symbols, re.MULTILINE) if "Py" not in name]
    source = "".join(f"void {name}(void) {{}}" for name in wanted)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"lib{name}.so.11"]
        subprocess.run(command, input=source, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    full, rtx = (
        json.loads(python("-W", "ignore", "-c", DESCRIBE, module, env=env))
        for module in ("tensorrt_bindings", "tensorrt_rtx_bindings")
    )
    trees = [ast.parse(path.read_text()) for path in PACKAGE.glob("*.py")]
    used = {n.attr for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    members = [name for name in rtx if name.split(".")[-1] in used and "__" not in name]
    assert len(members) > 50 and rtx["IExecutionContext.execute_async_v3"]
    differing = [n for n in members if n not in full or (not set(rtx[n]) & set(full[n]) and rtx[n])]
    assert sorted(differing) == [  # these are used only with TensorRT-RTX
        "ComputeCapability",
        "IBuilderConfig.num_compute_capabilities",
        "IBuilderConfig.set_compute_capability",
    ]
    assert "init_libnvinfer_plugins" in full


@pytest.mark.full
def test_without_its_library_or_a_suitable_gpu_it_says_what_to_install():
    hidden = "sys.modules.update(tensorrt=None, tensorrt_rtx=None, tensorrt_rtx_bindings=None)"
    message = refusal("tensorrt", double.environment(), hidden)
    assert "[tensorrt]" in message and "[rtx]" in message
    assert "found no GPU" in refusal("tensorrt", double.environment(GPUS=0))
    message = refusal("tensorrt", double.environment(SM=90))
    assert "this GPU is SM90" in message and "[tensorrt]" in message


@pytest.mark.full
def test_another_gpu_or_library_version_misses_the_cache(tmp_path):
    def builds(sm=89, **variables):
        env = double.environment(SM=sm) | {"ORT_CACHE_DIR": str(tmp_path), **variables}
        return builds_in_new_process("tensorrt", env)

    assert [builds(), builds(), builds(86), builds(TENSORRT_DOUBLE_VERSION="1.8")] == [1, 0, 1, 1]
