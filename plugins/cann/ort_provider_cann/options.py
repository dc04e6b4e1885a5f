"""The provider's options. Those that onnxruntime's CANN provider has go by its names."""

from functools import partial

from ort_bridge import Option

_run_time = partial(Option, affects_artifacts=False)

_PRECISIONS = (
    "must_keep_origin_dtype",
    "force_fp32",
    "cube_fp16in_fp32out",
    "force_fp16",
    "allow_fp32_to_fp16",
    "allow_fp32_to_bf16",
    "allow_mix_precision",
    "allow_mix_precision_fp16",
    "allow_mix_precision_bf16",
)
_IMPLEMENTATIONS = (
    "high_performance",
    "high_precision",
    "high_performance_for_all",
    "high_precision_for_all",
)

OPTIONS = (
    Option("precision_mode", _PRECISIONS[0], "The precision that atc may use.", _PRECISIONS),
    Option(
        "op_select_impl_mode",
        _IMPLEMENTATIONS[0],
        "Which implementation atc picks for operators that have two.",
        _IMPLEMENTATIONS,
    ),
    Option("optypelist_for_implmode", "", "The Ascend operators that this applies to, by commas."),
    _run_time("device_id", 0, "Which NPU to use."),
    _run_time("npu_mem_limit", 2**63 - 1, "The most bytes that the session's tensors may take."),
    _run_time(
        "arena_extend_strategy",
        "kNextPowerOfTwo",
        "How the sizes of the pool's blocks are rounded.",
        ("kNextPowerOfTwo", "kSameAsRequested"),
    ),
    _run_time("enable_cann_graph", True, "Always on: partitions are compiled whole.", (True,)),
    _run_time("enable_cann_subgraph", True, "Has no effect: a model is always partitioned."),
    _run_time("dump_om_model", True, "Keep compiled models in the artifact cache."),
    _run_time("dump_graphs", False, "Write what atc is given to the working directory."),
    _run_time("op_types_to_exclude", "", "ONNX operators to leave to other providers, by commas."),
    _run_time("atc_timeout", 1800.0, "The seconds after which a compilation is given up."),
)
