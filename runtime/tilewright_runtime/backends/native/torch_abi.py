"""The layout of the table through which the native library inspects torch tensors.

Stored files depend on it, so it can only grow at the end, and only with a way to tell its length.
"""

TORCH = (
    *("describe", "requires_grad_name", "is_grad_enabled", "is_tracing", "dispatch_mode_count"),
    *("forward_ad_globals", "dual_level_name"),
)
