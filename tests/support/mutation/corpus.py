"""Small models with inputs that they accept.

As a pytest plugin, this saves those that the tests run into the folder `$ORT_CORPUS`, which so
comes to cover every operator, fusion and native step that has a test.
"""

import collections
import hashlib
import os
import pickle
from pathlib import Path

import numpy as np
import onnx

import ort_core
from tests.support import random_graphs

LARGEST = 200_000
KEPT_OF_A_KIND = 6


def generated(seed):
    builder = random_graphs.generate(seed)
    return builder.model(), {name: builder.values[name] for name in builder.inputs}


def saved(path):
    model, feeds = pickle.loads(path.read_bytes())
    return onnx.load_from_string(model), feeds


def pytest_configure():
    folder, kinds = Path(os.environ["ORT_CORPUS"]), collections.Counter()
    create, run = ort_core.InferenceSession.__init__, ort_core.InferenceSession.run

    def remember(session, model, *arguments, **keywords):
        create(session, model, *arguments, **keywords)
        if isinstance(model, bytes | onnx.ModelProto):
            session.harvested = model if isinstance(model, bytes) else model.SerializeToString()

    def save(session, output_names, input_feed, run_options=None):
        outputs = run(session, output_names, input_feed, run_options)
        model, feeds = vars(session).pop("harvested", None), input_feed
        if model and all(isinstance(x, np.ndarray | list | dict) for x in feeds.values()):
            nodes = onnx.load_from_string(model).graph.node
            kind = frozenset((node.op_type, *(a.name for a in node.attribute)) for node in nodes)
            data = pickle.dumps((model, feeds))
            if len(data) < LARGEST and kinds[kind] < KEPT_OF_A_KIND:
                kinds[kind] += 1
                (folder / f"{hashlib.sha256(data).hexdigest()[:16]}.pickle").write_bytes(data)
        return outputs

    ort_core.InferenceSession.__init__, ort_core.InferenceSession.run = remember, save
