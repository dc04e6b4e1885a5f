"""The provider's options. Those that onnxruntime's TensorRT provider has go by its names."""

from ort_bridge import Option
from ort_provider_cuda import device
from ort_provider_cuda.device import run_time_option as _run_time

_NO_EFFECT = "Accepted, and has no effect."

OPTIONS = (
    *device.OPTIONS,
    Option("trt_fp16_enable", False, "Compute products and convolutions in float16."),
    Option("use_tf32", True, "Let float32 products round their inputs to TF32."),
    Option("trt_max_workspace_size", 0, "The most scratch bytes for a layer; 0 is no limit."),
    Option("trt_builder_optimization_level", 3, "Higher builds for longer.", range(6)),
    Option("trt_sparsity_enable", False, "Use sparse kernels for 2:4 sparse weights."),
    Option("trt_auxiliary_streams", -1, "The most extra streams; -1 leaves it to TensorRT."),
    # These choose partitions and profiles, which are in each engine's key themselves.
    _run_time("trt_min_subgraph_size", 1, "Leave groups of fewer nodes to other providers."),
    _run_time("trt_op_types_to_exclude", "", "Operators to leave to other providers, by commas."),
    _run_time("trt_max_partition_iterations", 1000, "How often the parser may refuse nodes."),
    _run_time("trt_profile_min_shapes", "", "The smallest inputs, such as a:1x8,b:1x8."),
    _run_time("trt_profile_opt_shapes", "", "The inputs to tune for."),
    _run_time("trt_profile_max_shapes", "", "The largest inputs."),
    _run_time("trt_engine_cache_enable", True, "Keep engines in the artifact cache."),
    _run_time("trt_engine_cache_path", "", "A folder for them, in place of ort-core's."),
    _run_time("trt_timing_cache_enable", True, "Reuse the builder's timings of kernels."),
    _run_time("trt_timing_cache_path", "", "A folder for them, in place of the engines'."),
    _run_time("trt_dump_subgraphs", False, "Write each partition to the working directory."),
    _run_time("trt_detailed_build_log", False, "Pass on TensorRT's progress, as warnings."),
    _run_time("trt_int8_enable", False, "Always off: quantise the model itself.", (False,)),
    _run_time("trt_engine_cache_prefix", "", _NO_EFFECT),
    _run_time("trt_context_memory_sharing_enable", True, _NO_EFFECT),
    _run_time("trt_force_sequential_engine_build", False, _NO_EFFECT),
    _run_time("trt_layer_norm_fp32_fallback", True, _NO_EFFECT),
    _run_time("trt_cuda_graph_enable", False, _NO_EFFECT),
)
