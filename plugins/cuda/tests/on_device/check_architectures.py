import architectures
import pytest
import stand_in
import torch
from device_support import assert_close, session


@pytest.mark.parametrize("name", architectures.NAMES)
def test_runs_as_one_partition_with_one_wait_and_matches_torch(name, capfd):
    module, make_inputs = architectures.build(name, small=True)
    running = session(architectures.export(module, make_inputs(2)))
    assert capfd.readouterr().err.count("nodes on CUDAExecutionProvider") == 1
    for batch in (3, 1, 3):
        inputs = make_inputs(batch)
        feeds = {key: tensor.numpy() for key, tensor in inputs.items()}
        names = "cuStreamSynchronize", "cuGraphLaunch", "bytes uploaded"
        before = [stand_in.counter(name) for name in names] if stand_in.is_active() else None
        with torch.no_grad():
            assert_close(running.run(None, feeds), [module(*inputs.values()).numpy()], 5e-3)
    assert "failed its check" not in capfd.readouterr().err
    if before:
        spent = [stand_in.counter(name) - old for name, old in zip(names, before, strict=True)]
        assert spent == [1, 1, sum(array.nbytes for array in feeds.values())]
