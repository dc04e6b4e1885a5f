"""cuBLASLt and cuDNN: the real ones on a GPU, and their doubles behind the stand-in."""

import numpy as np
import pytest
import stand_in
from device_support import TOLERANCES, assert_close, check_node, noise, on_cpu, session

from ort_provider_cuda.libraries import CublasLt, Cudnn
from tests.support.text_models import parse

USE = {"use_libraries": True}

if stand_in.is_active():
    from stand_in import libraries

    libraries.install(CublasLt)
    libraries.install(Cudnn)


@pytest.mark.parametrize("transA", [0, 1])
@pytest.mark.parametrize("transB", [0, 1])
def test_products_in_each_layout(transA, transB, passed):
    a, b = noise(*(70, 56)[:: 1 - 2 * transA]), noise(*(56, 90)[:: 1 - 2 * transB])
    check_node("Gemm", a, b, noise(90), transA=transA, transB=transB, options=USE)
    assert passed() == {"cuBLASLt"}


def test_a_batch_with_a_shared_operand(passed):
    check_node("MatMul", noise(40, 56), noise(5, 56, 33), options=USE)
    assert passed() == {"cuBLASLt"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_bias_residual_and_activation_survive_replay(dtype, passed):
    model = parse(
        """g (T[2, 16, 12, 32] x) => (T[2, 16, 12, 32] y) {
            c = Conv<pads = [1, 2, 1, 2], dilations = [1, 2], group = 2>(x, filters, shift)
            s = Add(c, x)  r = Relu(s)
            p = MatMul(r, w)  b = Add(p, bias)  t = Add(b, x)  y = Relu(t)
        }""".replace("T[", "float[" if dtype == np.float32 else "float16["),
        filters=noise(16, 8, 3, 3, dtype=dtype),
        shift=noise(16, dtype=dtype),
        w=noise(32, 32, dtype=dtype),
        bias=noise(32, dtype=dtype),
    )
    running = session(model, cudnn_conv_algo_search="EXHAUSTIVE", **USE)
    for seed in range(3):
        feeds = {"x": noise(2, 16, 12, 32, dtype=dtype, seed=seed)}
        tolerance = TOLERANCES[np.dtype(dtype).name]
        assert_close(running.run(None, feeds), on_cpu(model, feeds), tolerance)
    assert passed() == {"cuBLASLt", "cuDNN"}


def test_uneven_padding_is_kept_from_cudnn(passed):
    check_node("Conv", noise(1, 16, 15, 15), noise(32, 16, 2, 2), pads=[0, 0, 1, 1], options=USE)
    assert "cuDNN" not in passed()
