"""The one table of what schemas do not say, or say wrongly. Operators are named without their overload."""

# Unless `training` is false, these update their running statistics, and their schemas do not say so.
HIDDEN_WRITERS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
    | {"batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
)
STATISTICS = ("running_mean", "running_var")

# Their writes to anything but `self` leave version counters alone.
UNVERSIONED_WRITERS = HIDDEN_WRITERS | {
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "rrelu_with_noise",
    "rrelu_with_noise_",
}

# Autograd does not see what these write, in place or into an out, so the target keeps its history.
UNSEEN_WRITERS = frozenset(
    {f"logical_{name}{suffix}" for name in ("and", "or", "xor", "not") for suffix in ("", "_")}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)

# Views whose schemas declare none.
HIDDEN_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})

# Composites whose bodies read values, or do something else for a tensor without data. They count as kernels.
OPAQUE_COMPOSITES = frozenset({"istft", "max_pool1d", "one_hot"})

# Composites whose bodies leave out what only a gradient needs, and hold nothing that autocast acts on.
SEE_REQUIRES_GRAD = frozenset({"embedding_bag"})

# Their shape rules can give other strides or shapes than their CPU kernels. The OpInfo sweep audits this list.
DOUBTFUL_LAYOUTS = frozenset(
    {
        *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
        *("_native_batch_norm_legit_no_training", "_batch_norm_no_update", "_batch_norm_with_update_functional"),
        *("reflection_pad3d", "reflection_pad2d_backward", "reflection_pad3d_backward"),
        *("replication_pad3d", "replication_pad2d_backward", "replication_pad3d_backward"),
        *("binary_cross_entropy", "multilabel_margin_loss_forward", "nll_loss2d_forward"),
        *("huber_loss_backward", "mse_loss_backward", "smooth_l1_loss_backward"),
        *("_log_softmax_backward_data", "_softmax_backward_data", "glu_backward", "log_sigmoid_forward"),
        *("_embedding_bag_forward_only", "channel_shuffle", "index_fill", "max_pool1d", "max_unpool2d", "normal"),
        *("native_channel_shuffle", "roll", "isin", "poisson", "_standard_gamma", "_weight_norm_interface"),
    }
)

# Like pointwise operators and reductions, they take any strides. Other kernels may count on a composite's `contiguous`.
ANY_STRIDES = frozenset(
    {
        *("cat", "stack", "clone", "_to_copy", "to", "type_as", "copy", "flip", "repeat", "tril", "triu", "cumsum"),
        *("index", "index_put", "index_select", "index_copy", "index_add", "index_fill", "gather", "embedding"),
        *("scatter", "scatter_add", "slice_scatter", "select_scatter", "diagonal_scatter"),
        *("masked_fill", "fill", "zero"),
        *("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "einsum", "softmax", "scaled_dot_product_attention"),
        *("new_empty", "new_zeros", "new_ones", "new_full", "empty_like", "full_like", "ones_like", "zeros_like"),
    }
)

# Given other strides than a composite would give them, these return wrong values and no error.
TRUST_STRIDES = frozenset({"_scaled_dot_product_flash_attention_for_cpu", "mkldnn_rnn_layer", "_weight_norm_interface"})

# Like pointwise operators, they order their result's dimensions by the operand's strides.
FOLLOW_STRIDES = frozenset({"_to_copy", "empty_like", "full_like", "ones_like", "zeros_like"})

# Their new tensors are contiguous, and their pure twins' follow the operand.
CONTIGUOUS_RESULTS = frozenset({"rrelu_with_noise"})

# Their shape rules pass the result off as a dense tensor.
OTHER_KINDS = {
    "to_mkldnn": "an MKL-DNN (mkldnn)",
    **dict.fromkeys(["quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel"], "a quantized"),
}

# Given an out, these reductions accumulate in its dtype.
COMPUTE_IN_OUT_DTYPE = frozenset({"sum", "prod", "cumsum", "cumprod"})

# A call may raise for the values in an integer tensor of one of these names, or for an integer divisor.
INDEX_ARGUMENTS = ("index", "indices", "target")
DIVISIONS = frozenset({"div", "floor_divide", "fmod", "remainder"})

# Applying one twice is applying it once, so elements that share memory get a definite value.
IDEMPOTENT = frozenset(
    {"fill_", "zero_", "clamp_", "clamp_min_", "clamp_max_", "relu_", "abs_", "floor_", "ceil_", "trunc_", "sign_"}
)

# They treat each element by itself, though they lack the `pointwise` tag.
UNTAGGED_POINTWISE = frozenset({"copy_", "fill_", "zero_", "masked_fill_", "floor_divide", "floor_divide_"})

# An operator with one of these arguments draws no random number while that argument is false or zero.
RANDOMNESS_SWITCHES = ("dropout_p", "train", "training")

# They return a tensor, but are called for the error that they may raise.
CHECKS = frozenset({"_functional_assert_async", "_functional_sym_constrain_range"})

# They raise for some values, and a program may want to catch that.
VALUE_CHECKS = frozenset(
    {"_linalg_check_errors", "_assert_async", "cholesky", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
    | {"multinomial", "one_hot", "index", "index_select", "gather", "take", "embedding"}
)

# What Python code calls for the products that autocast runs in low precision.
IN_LOW_PRECISION = frozenset(
    {"@", "matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "scaled_dot_product_attention"}
    | {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
)

# They fill a tensor with random numbers, whatever it held.
SAMPLERS = frozenset(
    {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"}
)

# In-place operators whose namesake does something else.
NO_TWIN = frozenset({"copy_", "resize_", "resize_as_", "set_", "_foreach_copy_", "_foreach_zero_"})

# While they draw, their derivative reads what the mutable operator would have written.
WRONG_DERIVATIVE = frozenset({"rrelu_with_noise_functional"})
