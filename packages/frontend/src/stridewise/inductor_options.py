"""What becomes of Inductor's options, which libraries pass to whichever backend they are given."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any

RENAMED = {"triton.cudagraphs": "cudagraphs", "comprehensive_padding": "pad_strides"}

_IMPLIED: Mapping[str, Mapping[str, bool]] = {
    "align_random_eager": {"fallback_random": True},
    "fallback_by_default": {"fallback_random": True},
    "deterministic": {"max_autotune": False},  # timing would choose the order of sums
}
"""Our options that these stand for when they are on."""

_PASSES = """
    pre_grad_custom_pass joint_custom_pre_pass joint_custom_post_pass post_grad_custom_pre_pass
    post_grad_custom_post_pass _pre_fusion_custom_pass _post_fusion_custom_pass add_pre_grad_passes
    custom_partitioner_fn external_matmul
"""
_REFUSED = {
    **dict.fromkeys(_PASSES.split(), "it runs none of the code that extends Inductor"),
    **dict.fromkeys(("nan_asserts", "runtime_triton_nan_asserts"), "its kernels do not look for NaN"),
    "batch_invariant": "the order of its sums depends on sizes",
    "triton.cudagraph_or_error": "it runs a graph that it cannot capture without a CUDA graph",
}
"""Each with the reason. They pass when they are off."""

_AS_IN_EAGER = """
    emulate_precision_casts emulate_precision_casts_on_saved_tensors emulate_divison_rounding force_same_precision
    eager_numerics.division_rounding eager_numerics.disable_ftz eager_numerics.use_pytorch_libdevice strict_signed_zero
    use_fast_math cuda.use_fast_math cpp.enable_unsafe_math_opt_flag cpp.enable_floating_point_contract_flag
    triton.codegen_upcast_to_fp32 keep_output_stride strict_output_strides size_asserts scalar_asserts alignment_asserts
    assert_indirect_indexing do_not_emit_runtime_assertions assume_aligned_inputs assume_32bit_indexing
"""
"""They ask for eager's rounding, strides and checks, or allow less."""

_TUNING = """
    aggressive_fusion allow_buffer_reuse always_keep_tensor_constants b2b_gemm_pass batch_fusion benchmark_combo_kernel
    benchmark_epilogue_fusion benchmark_fusion combo_kernels combo_kernels_autotune combo_kernel_allow_mixed_sizes
    combo_kernel_foreach_dynamic_shapes constant_and_index_propagation conv_1x1_as_mm coordinate_descent_tuning
    coordinate_descent_check_all_directions coordinate_descent_search_radius cpp_wrapper dce decompose_mem_bound_mm
    disable_padding_cpu dynamic_scale_rblock efficient_conv_bn_eval_fx_passes enable_auto_functionalized_v2
    enable_linear_binary_folding epilogue_fusion epilogue_fusion_first force_fuse_int_mm_with_mul
    force_layout_optimization force_pointwise_cat force_shape_pad freezing_discard_parameters graph_partition
    group_fusion implicit_fallbacks inplace_buffers inplace_padding joint_graph_constant_folding layout_optimization
    loop_ordering_after_fusion max_fusion_size memory_planning memory_pool mixed_mm_choice online_softmax
    pad_channels_last pad_dynamic_shapes pad_outputs pattern_matcher permute_fusion pick_loop_orders
    post_grad_fusion_options pre_grad_fusion_options prologue_fusion realize_acc_reads_threshold
    realize_opcount_threshold realize_reads_threshold reorder_for_compute_comm_overlap
    reorder_for_compute_comm_overlap_passes reorder_for_locality reorder_for_peak_memory score_fusion_memory_threshold
    shape_padding split_cat_fx_passes split_reductions static_weight_shapes unroll_reductions_threshold use_mixed_mm
    use_static_cuda_launcher wrap_inductor_compiled_regions _micro_pipeline_tp _fuse_ddp_communication

    autotune_fallback_to_aten autotune_in_subproc autotune_multi_device max_autotune_conv_backends max_autotune_gemm
    max_autotune_gemm_backends max_autotune_gemm_search_space max_autotune_flex_search_space max_autotune_pointwise
    search_autotune_cache

    autotune_local_cache autotune_remote_cache bundled_autotune_remote_cache compile_threads force_disable_caches
    fx_graph_cache fx_graph_remote_cache worker_start_method

    cpp.cxx cpp.dynamic_threads cpp.enable_concat_linear cpp.enable_grouped_gemm_template cpp.min_chunk_size
    cpp.simdlen cpp.threads cpp.weight_prepack

    triton.autotune_at_compile_time triton.autotune_cublasLt triton.autotune_pointwise triton.coalesce_tiling_analysis
    triton.cooperative_reductions triton.cudagraph_capture_sizes triton.cudagraph_skip_dynamic_graphs
    triton.cudagraph_support_input_mutation triton.cudagraph_trees triton.dense_indexing triton.divisible_by_16
    triton.enable_pdl triton.enable_persistent_tma_matmul triton.max_tiles triton.mix_order_reduction
    triton.multi_kernel triton.native_matmul triton.persistent_reductions triton.prefer_nd_tiling
    triton.skip_cudagraph_warmup triton.tile_reductions triton.use_block_ptr triton.use_tensor_descriptor
"""
_LOGGING = """
    annotate_training autotune_num_choices_displayed benchmark_harness benchmark_kernel comment_origin debug
    debug_fusion developer_warnings disable_progress max_autotune_report_choices_stats profile_bandwidth
    profiler_mark_wrapper_call verbose_progress warn_mix_layout cpp.descriptive_names cpp.enable_kernel_profile
    trace.debug_dir trace.debug_log trace.enabled trace.fx_graph trace.fx_graph_transformed
    trace.graph_diagram trace.info_log trace.ir_post_fusion
    trace.ir_pre_fusion trace.output_code trace.provenance_tracking_level triton.cudagraph_dynamic_shape_warn_limit
    triton.debug_sync_graph triton.debug_sync_kernel triton.descriptive_names triton.store_cubin
    triton.unique_kernel_names
"""
_WITHOUT_EFFECT = {
    **dict.fromkeys(_AS_IN_EAGER.split(), "stridewise always keeps eager's rounding, strides and checks"),
    **dict.fromkeys(_TUNING.split(), "it only tunes Inductor"),
    **dict.fromkeys(_LOGGING.split(), "it is for debugging Inductor"),
}
NAMES = {*_IMPLIED, *_REFUSED, *_WITHOUT_EFFECT}


def translated(name: str, value: Any) -> Mapping[str, bool]:
    """Our options for one of `NAMES`."""
    if name in _REFUSED and value:
        raise ValueError(f"stridewise cannot honour Inductor's option {name!r}: {_REFUSED[name]}.")
    if name in _WITHOUT_EFFECT:
        _log_once(name)
    return _IMPLIED.get(name, {}) if value else {}


@cache
def _log_once(name: str) -> None:
    logging.getLogger("stridewise.options").warning("the option %r has no effect: %s", name, _WITHOUT_EFFECT[name])
