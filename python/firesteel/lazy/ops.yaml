# How each op on lazy tensors is handled. docs/lazy.md describes the format.
# In-place and `out=` variants of generated ops follow from them, and are not listed.

primitives: [data, scalar, cast, item, window, update]

generated:
  - op: [
      __lshift__.Scalar, __lshift__.Tensor, __rshift__.Scalar, __rshift__.Tensor,
      _adaptive_avg_pool2d, _adaptive_avg_pool2d_backward, _adaptive_avg_pool3d,
      _adaptive_avg_pool3d_backward, _addmm_activation, _aminmax, _aminmax.dim,
      _batch_norm_no_update, _batch_norm_with_update_functional, _cdist_forward, _convolution,
      _euclidean_dist, _fused_rms_norm_backward, _index_put_impl, _int_mm, _is_all_true,
      _is_any_true, _log_softmax, _log_softmax_backward_data, _logcumsumexp,
      _native_batch_norm_legit.no_stats, _native_batch_norm_legit_functional,
      _native_batch_norm_legit_no_training, _prelu_kernel, _prelu_kernel_backward, _reshape_alias,
      _reshape_alias_copy, _reshape_copy, _safe_softmax, _softmax, _softmax_backward_data,
      _unsafe_index.Tensor, _unsafe_index_put, _unsafe_masked_index,
      _unsafe_masked_index_put_accumulate, _unsafe_view, _upsample_nearest_exact1d,
      _upsample_nearest_exact1d_backward, _upsample_nearest_exact2d,
      _upsample_nearest_exact2d_backward, _upsample_nearest_exact3d,
      _upsample_nearest_exact3d_backward, _weight_norm_interface, _weight_norm_interface_backward,
      abs, acos, acosh, adaptive_max_pool2d, adaptive_max_pool2d_backward, adaptive_max_pool3d,
      adaptive_max_pool3d_backward, add.Scalar, add.Tensor, addbmm, addcdiv, addcmul, addmm,
      addmm.dtype, addmv, addr, affine_grid_generator, alias_copy, all, all.dim, all.dims, amax,
      amin, aminmax, any, any.dim, any.dims, argmax, argmin, asin, asinh, atan, atan2, atanh,
      avg_pool2d, avg_pool2d_backward, avg_pool3d, avg_pool3d_backward, baddbmm, baddbmm.dtype,
      batch_norm_backward, binary_cross_entropy, binary_cross_entropy_backward,
      binary_cross_entropy_with_logits, bitwise_and.Scalar, bitwise_and.Scalar_Tensor,
      bitwise_and.Tensor, bitwise_left_shift.Scalar_Tensor, bitwise_left_shift.Tensor,
      bitwise_left_shift.Tensor_Scalar, bitwise_not, bitwise_or.Scalar, bitwise_or.Scalar_Tensor,
      bitwise_or.Tensor, bitwise_right_shift.Scalar_Tensor, bitwise_right_shift.Tensor,
      bitwise_right_shift.Tensor_Scalar, bitwise_xor.Scalar, bitwise_xor.Scalar_Tensor,
      bitwise_xor.Tensor, block_diag, bmm, bmm.dtype, bucketize.Scalar, bucketize.Tensor, cat,
      ceil, celu, channel_shuffle, clamp, clamp.Tensor, clamp_max, clamp_max.Tensor, clamp_min,
      clamp_min.Tensor, clone, col2im, constant_pad_nd, convolution, convolution_backward, copy,
      copysign.Scalar, copysign.Tensor, cos, cosh, count_nonzero, count_nonzero.dim_IntList,
      cummax, cummin, cumprod, cumsum, deg2rad, detach_copy, diag_embed, diagonal,
      diagonal_backward, diagonal_copy, diagonal_scatter, digamma, dist, div.Scalar,
      div.Scalar_mode, div.Tensor, div.Tensor_mode, dot, elu, elu_backward, embedding,
      embedding_dense_backward, empty_like, eq.Scalar, eq.Tensor, erf, erfc, erfinv, exp, exp2,
      expand, expand_copy, expm1, fill.Scalar, fill.Tensor, flip, floor, floor_divide,
      floor_divide.Scalar, fmax, fmin, fmod.Scalar, fmod.Tensor, frac, fractional_max_pool2d,
      fractional_max_pool2d_backward, fractional_max_pool3d, fractional_max_pool3d_backward,
      frexp.Tensor, full_like, gather, ge.Scalar, ge.Tensor, gelu, gelu_backward, glu,
      glu_backward, grid_sampler_2d, grid_sampler_2d_backward, gt.Scalar, gt.Tensor, hardshrink,
      hardshrink_backward, hardsigmoid, hardsigmoid_backward, hardswish, hardswish_backward,
      hardtanh, hardtanh_backward, heaviside, huber_loss, huber_loss_backward, hypot, im2col,
      index.Tensor, index_add, index_copy, index_fill.int_Scalar, index_fill.int_Tensor,
      index_put, index_reduce, index_select, isin.Scalar_Tensor, isin.Tensor_Scalar,
      isin.Tensor_Tensor, isinf, isnan, isneginf, isposinf, ldexp.Tensor, le.Scalar, le.Tensor,
      leaky_relu, leaky_relu_backward, lerp.Scalar, lerp.Tensor, lgamma, lift_fresh_copy,
      linalg__powsum, linalg_cross, linalg_vector_norm, linspace.Scalar_Tensor,
      linspace.Tensor_Scalar, linspace.Tensor_Tensor, log, log10, log1p, log2,
      log_sigmoid_backward, log_sigmoid_forward, logaddexp, logaddexp2, logcumsumexp, logical_and,
      logical_not, logical_or, logical_xor, logit, logit_backward, logspace.Scalar_Tensor,
      logspace.Tensor_Scalar, logspace.Tensor_Tensor, logsumexp, lt.Scalar, lt.Tensor,
      masked_fill.Scalar, masked_fill.Tensor, masked_scatter, masked_scatter_backward, max,
      max.dim, max_pool2d_with_indices, max_pool2d_with_indices_backward, max_pool3d_with_indices,
      max_pool3d_with_indices_backward, max_unpool2d, max_unpool3d, maximum, mean, mean.dim, min,
      min.dim, minimum, mish, mish_backward, mm, mm.dtype, mse_loss, mse_loss_backward,
      mul.Scalar, mul.Tensor, mv, mvlgamma, nan_to_num, nansum, narrow_copy,
      native_batch_norm_backward, native_dropout_backward, native_group_norm,
      native_group_norm_backward, native_layer_norm, native_layer_norm_backward, ne.Scalar,
      ne.Tensor, neg, new_empty, new_empty_strided, new_full, new_ones, new_zeros, nextafter,
      nll_loss2d_backward, nll_loss2d_forward, nll_loss_backward, nll_loss_forward, norm.Scalar,
      norm.ScalarOpt_dim, norm.ScalarOpt_dim_dtype, norm.ScalarOpt_dtype, ones_like, permute,
      permute_copy, pixel_shuffle, pixel_unshuffle, pow.Scalar, pow.Tensor_Scalar,
      pow.Tensor_Tensor, prod, prod.dim_int, put, rad2deg, reciprocal, reflection_pad1d,
      reflection_pad1d_backward, reflection_pad2d, reflection_pad2d_backward, reflection_pad3d,
      reflection_pad3d_backward, relu, remainder.Scalar, remainder.Scalar_Tensor,
      remainder.Tensor, renorm, repeat, replication_pad1d, replication_pad1d_backward,
      replication_pad2d, replication_pad2d_backward, replication_pad3d,
      replication_pad3d_backward, roll, rot90, round, round.decimals, rsqrt, rsub.Scalar,
      rsub.Tensor, scatter.reduce, scatter.src, scatter.value, scatter.value_reduce, scatter_add,
      scatter_reduce.two, searchsorted.Scalar, searchsorted.Tensor, select.int, select_backward,
      select_copy.int, select_scatter, sgn, sigmoid, sigmoid_backward, sign, signbit, silu,
      silu_backward, sin, sinc, sinh, slice.Tensor, slice_backward, slice_copy.Tensor,
      slice_scatter, smooth_l1_loss, smooth_l1_loss_backward, soft_margin_loss,
      soft_margin_loss_backward, softplus, softplus_backward, softshrink, softshrink_backward,
      sort, sort.stable, special_entr, special_xlog1py, special_xlog1py.other_scalar,
      special_xlog1py.self_scalar, split.Tensor, split_copy.Tensor, split_with_sizes,
      split_with_sizes_copy, sqrt, squeeze, squeeze.dim, squeeze.dims, squeeze_copy,
      squeeze_copy.dim, squeeze_copy.dims, stack, std.correction, std_mean.correction, sub.Scalar,
      sub.Tensor, sum, sum.dim_IntList, t, t_copy, take, tan, tanh, tanh_backward, threshold,
      threshold_backward, topk, trace, transpose.int, transpose_copy.int, tril, triu, trunc,
      unbind.int, unbind_copy.int, unfold, unfold_backward, unfold_copy, unsafe_split.Tensor,
      unsafe_split_with_sizes, unsqueeze, unsqueeze_copy, upsample_bicubic2d,
      upsample_bicubic2d_backward, upsample_bilinear2d, upsample_bilinear2d_backward,
      upsample_linear1d, upsample_linear1d_backward, upsample_nearest1d,
      upsample_nearest1d_backward, upsample_nearest2d, upsample_nearest2d_backward,
      upsample_nearest3d, upsample_nearest3d_backward, upsample_trilinear3d,
      upsample_trilinear3d_backward, var.correction, var_mean.correction, vdot, view, view_copy,
      where.self, xlogy.Scalar_Other, xlogy.Scalar_Self, xlogy.Tensor, zero, zeros_like,
    ]

recorded:
  - {op: _to_copy, function: conversion}
  - function: attention
    op: [
      _scaled_dot_product_flash_attention_for_cpu,
      _scaled_dot_product_flash_attention_for_cpu_backward, _scaled_dot_product_flash_attention,
      _scaled_dot_product_flash_attention_backward, _scaled_dot_product_efficient_attention,
      _scaled_dot_product_efficient_attention_backward, _scaled_dot_product_cudnn_attention,
      _scaled_dot_product_cudnn_attention_backward,
    ]

handwritten:
  - {op: _local_scalar_dense, function: item}
  - {op: is_same_size, function: same_size}
  - {op: [alias, detach], function: same_view}
  - {op: [detach_, lift_fresh], function: unchanged}
  - {op: [as_strided, as_strided_], function: as_strided}
  - {op: copy_, function: copy}
  - {op: _index_put_impl_, function: index_put}
  - {op: [native_batch_norm, _native_batch_norm_legit], function: batch_norm}
  - {op: native_dropout, function: dropout}
  - function: draw_like
    op: [bernoulli.p, rand_like, randn_like, randint_like, randint_like.low_dtype]
  - function: draw_like
    optional: true
    op: [rand_like.generator, randn_like.generator, randint_like.generator]
  - function: draw_into
    op: [
      bernoulli_.float, cauchy_, exponential_, geometric_, log_normal_, normal_, random_,
      random_.from, random_.to, uniform_,
    ]
  - function: each_member
    op: [
      _foreach_abs, _foreach_abs_, _foreach_add.List, _foreach_add.Scalar,
      _foreach_add.ScalarList, _foreach_add.Tensor, _foreach_add_.List, _foreach_add_.Scalar,
      _foreach_add_.ScalarList, _foreach_add_.Tensor, _foreach_addcdiv.Scalar,
      _foreach_addcdiv.ScalarList, _foreach_addcdiv.Tensor, _foreach_addcdiv_.Scalar,
      _foreach_addcdiv_.ScalarList, _foreach_addcdiv_.Tensor, _foreach_addcmul.Scalar,
      _foreach_addcmul.ScalarList, _foreach_addcmul.Tensor, _foreach_addcmul_.Scalar,
      _foreach_addcmul_.ScalarList, _foreach_addcmul_.Tensor, _foreach_clamp_max.List,
      _foreach_clamp_max.Scalar, _foreach_clamp_max.ScalarList, _foreach_clamp_max_.List,
      _foreach_clamp_max_.Scalar, _foreach_clamp_max_.ScalarList, _foreach_clamp_min.List,
      _foreach_clamp_min.Scalar, _foreach_clamp_min.ScalarList, _foreach_clamp_min_.List,
      _foreach_clamp_min_.Scalar, _foreach_clamp_min_.ScalarList, _foreach_copy_,
      _foreach_div.List, _foreach_div.Scalar, _foreach_div.ScalarList, _foreach_div.Tensor,
      _foreach_div_.List, _foreach_div_.Scalar, _foreach_div_.ScalarList, _foreach_div_.Tensor,
      _foreach_exp, _foreach_exp_, _foreach_lerp.List, _foreach_lerp.Scalar,
      _foreach_lerp.ScalarList, _foreach_lerp_.List, _foreach_lerp_.Scalar,
      _foreach_lerp_.ScalarList, _foreach_log, _foreach_log_, _foreach_maximum.List,
      _foreach_maximum.Scalar, _foreach_maximum.ScalarList, _foreach_maximum_.List,
      _foreach_maximum_.Scalar, _foreach_maximum_.ScalarList, _foreach_minimum.List,
      _foreach_minimum.Scalar, _foreach_minimum.ScalarList, _foreach_minimum_.List,
      _foreach_minimum_.Scalar, _foreach_minimum_.ScalarList, _foreach_mul.List,
      _foreach_mul.Scalar, _foreach_mul.ScalarList, _foreach_mul.Tensor, _foreach_mul_.List,
      _foreach_mul_.Scalar, _foreach_mul_.ScalarList, _foreach_mul_.Tensor, _foreach_neg,
      _foreach_neg_, _foreach_norm.Scalar, _foreach_pow.List, _foreach_pow.Scalar,
      _foreach_pow.ScalarList, _foreach_pow_.List, _foreach_pow_.Scalar, _foreach_pow_.ScalarList,
      _foreach_reciprocal, _foreach_reciprocal_, _foreach_rsqrt, _foreach_rsqrt_,
      _foreach_sigmoid, _foreach_sigmoid_, _foreach_sign, _foreach_sign_, _foreach_sqrt,
      _foreach_sqrt_, _foreach_sub.List, _foreach_sub.Scalar, _foreach_sub.ScalarList,
      _foreach_sub_.List, _foreach_sub_.Scalar, _foreach_sub_.ScalarList, _foreach_tanh,
      _foreach_tanh_, _foreach_zero_,
    ]
