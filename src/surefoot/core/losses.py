"""PPO's losses. They take arrays, not networks; `valid` leaves padding out of every mean."""

from jaxtyping import Float

from surefoot.core.arrays import Array, Scalar, namespace
from surefoot.core.statistics import Valid, masked_mean

# exp(20) is far past any clip, yet its square still fits in float32.
_MAX_LOG_RATIO = 20.0


def policy_loss(
    log_ratio: Float[Array, "*batch"],
    advantage: Float[Array, "*batch"],
    *,
    clip: Scalar | None,
    dual_clip: Scalar | None = None,
    valid: Valid = None,
) -> Float[Array, ""]:
    """PPO's surrogate (Schulman et al. 2017, eq. 7), negated; `log_ratio` is new minus old.

    `dual_clip` (Ye et al. 2020) also bounds what one sample with a negative advantage can cost.
    With no `clip` it is the plain importance-weighted objective.
    """
    xp, ratio = namespace(log_ratio, advantage), _ratio(log_ratio)
    if clip is None:
        return -masked_mean(ratio * advantage, valid)
    harmful = xp.maximum(ratio, 1 - clip)
    if dual_clip is not None:
        harmful = xp.minimum(harmful, dual_clip)
    capped = xp.where(advantage > 0, xp.minimum(ratio, 1 + clip), harmful)
    return -masked_mean(capped * advantage, valid)


def value_loss(
    value: Float[Array, "*batch"],
    old_value: Float[Array, "*batch"],
    target: Float[Array, "*batch"],
    *,
    clip: Scalar | None = None,
    valid: Valid = None,
) -> Float[Array, ""]:
    """Half the squared error. With `clip`, no sample gains by moving further from `old_value`."""
    xp = namespace(value, old_value, target)
    error = xp.square(value - target)
    if clip is not None:
        held = old_value + xp.clip(value - old_value, -clip, clip)
        error = xp.maximum(error, xp.square(held - target))
    return 0.5 * masked_mean(error, valid)


def kl_estimate(log_ratio: Float[Array, "*batch"], valid: Valid = None) -> Float[Array, ""]:
    """KL(old ‖ new) from the old policy's samples: mean(ρ - 1 - log ρ), which is never negative."""
    xp = namespace(log_ratio)
    log_ratio = xp.minimum(log_ratio, _MAX_LOG_RATIO)
    return masked_mean(xp.maximum(xp.expm1(log_ratio) - log_ratio, 0.0), valid)


def clip_fraction(
    log_ratio: Float[Array, "*batch"], *, clip: Scalar, valid: Valid = None
) -> Float[Array, ""]:
    """The fraction of samples whose ratio lies outside 1 ± `clip`."""
    outside = namespace(log_ratio).abs(_ratio(log_ratio) - 1) > clip
    return masked_mean(outside.astype(log_ratio.dtype), valid)


def _ratio(log_ratio: Array) -> Array:
    xp = namespace(log_ratio)
    return xp.exp(xp.minimum(log_ratio, _MAX_LOG_RATIO))
