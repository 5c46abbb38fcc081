"""The one table of what schemas do not say, or say wrongly. Operators are named without their overload."""

# With `training`, these update their running statistics, and their schemas do not say so.
HIDDEN_WRITERS = frozenset({"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"})
STATISTICS = ("running_mean", "running_var")

# Their writes to anything but `self` leave version counters alone.
UNVERSIONED_WRITERS = HIDDEN_WRITERS | {
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "batch_norm_update_stats",
    "rrelu_with_noise",
    "rrelu_with_noise_",
}

# Views whose schemas declare none.
HIDDEN_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})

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

# In-place operators whose namesake does something else.
NO_TWIN = frozenset({"copy_", "resize_", "resize_as_", "set_", "_foreach_copy_", "_foreach_zero_"})

# Only their arguments' shapes matter, or nothing flows back to them.
NO_GRADIENT_TO_SELF = frozenset({"normal_functional", "bernoulli", "random", "cauchy", "exponential", "geometric"})

# Their derivative reads what the mutable operator would have written.
WRONG_DERIVATIVE = frozenset({"rrelu_with_noise_functional"})
