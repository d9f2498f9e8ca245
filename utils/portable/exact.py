"""The operations whose own kernels give the same bits everywhere. So do views, and all that has only integers."""

_CREATING = """
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones
    full full_like new_full scalar_tensor eye fill zero _efficientzerotensor
"""
_COPYING = """
    clone copy _to_copy lift_fresh_copy cat stack repeat roll flip tril triu constant_pad_nd diag_embed
    split_with_sizes_copy unsafe_split unsafe_split_with_sizes _unsafe_view
    slice_backward select_backward diagonal_backward slice_scatter select_scatter
"""
_SELECTING = """
    index _unsafe_index index_select gather take embedding where masked_fill masked_select masked_scatter index_fill
    threshold threshold_backward nan_to_num
"""
_COMPARING = """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf isin any all nonzero count_nonzero argmax argmin
    logical_and logical_or logical_xor logical_not bucketize searchsorted
"""
_ROUNDING_ONCE = "mul neg abs sign sgn floor ceil trunc frexp"
_BOOKKEEPING = """
    _local_scalar_dense _pin_memory is_pinned record_stream set resize is_same_size _assert_async
    squeeze unsqueeze transpose t as_strided detach
"""
EXACT = frozenset((_CREATING + _COPYING + _SELECTING + _COMPARING + _ROUNDING_ONCE + _BOOKKEEPING).split())

# These choose among their inputs. But -0 and +0 are equal, and which of them is chosen depends on the instruction set.
CHOOSING = frozenset("max min amax amin aminmax maximum minimum clamp clamp_min clamp_max relu hardtanh".split())  # noqa: SIM905
