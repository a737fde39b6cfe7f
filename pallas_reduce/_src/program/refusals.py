"""The error for what cannot run in a row program: what the user wrote, and what to write."""

from __future__ import annotations

from pallas_reduce._src import compat

_SCAN = "A running reduction has to stay outside. For top-p there is pr.mask_logits."
_LOOP = "Write a Python loop, which is unrolled, or loop around the fused function."
_SET = "To set one value, write jnp.where(jnp.arange(x.size) == i, value, x)."
GROUPS = "For groups of neighbours there are pr.group_sum, pr.group_max and pr.quantize."
PAIRS = (
    "For even and odd positions, mask with jnp.arange(x.size) % 2, and sum each pair with"
    " pr.group_sum(..., 2)."
)
PARTS = "A row can be cut into at most 8 equal parts, and x[i] picks one value."
_OUTSIDE = "Move it outside the fused function."
_ADVICE = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), _SCAN),
    **dict.fromkeys(("scan", "while"), _LOOP),
    **dict.fromkeys(("scatter", "dynamic_update_slice"), _SET),
    **dict.fromkeys(("sort", "approx_top_k"), "Select with pr.top_k or pr.mask_logits."),
    **dict.fromkeys(("dynamic_slice", "gather"), PARTS),
    **dict.fromkeys(("reshape", "reduce_window_sum", "reduce_window_max"), GROUPS),
    "scatter-add": "To add to one value, write x + jnp.where(jnp.arange(x.size) == i, value, 0).",
    "cond": "Compute both branches, and choose with jnp.where.",
    "custom_vjp_call": "Give the rule with jax.custom_jvp, or put it around the fused function.",
    "random_unwrap": "Pass a typed key, from jax.random.key or jax.random.wrap_key_data.",
    "slice": PAIRS,
}


def refusal(
    name: str,
    eqn: compat.Equation,
    reason: str,
    advice: str | None = None,
    *,
    call: compat.Equation = None,
) -> NotImplementedError:
    """`call` is the outermost call that the equation lies in, which has the user's line."""
    primitive = eqn.params["monoid"].name if eqn.primitive.name == "fold" else eqn.primitive.name
    place, text = compat.user_source(call or eqn)
    if text:
        place += f", in `{text}`"
    elif call and "name" in call.params:
        place += f", in {call.params['name'].lstrip('_')}"
    advice = advice or _ADVICE.get(primitive, _OUTSIDE)
    return NotImplementedError(f"{name}: '{primitive}' ({place}) {reason}. {advice}")
