"""PPO's loss on a set of samples."""

from typing import Any, NamedTuple

from jaxtyping import Float

from surefoot.core import losses
from surefoot.core.arrays import Array
from surefoot.core.statistics import Valid, explained_variance, masked_mean, standardize
from surefoot.ppo.agent import Output
from surefoot.ppo.config import PPOConfig


class Targets(NamedTuple):
    """What is fixed for each sample while an update runs."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    value_target: Float[Array, "*batch"]
    valid: Valid


class PolicyOutputs(NamedTuple):
    """What an agent makes of each sample now."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]

    @classmethod
    def of(cls, output: Output, action: Array) -> "PolicyOutputs":
        distribution = output.distribution
        return cls(distribution.log_prob(action), output.value, distribution.entropy())


class Dials(NamedTuple):
    """The settings that schedules move. As arguments, they change without a new compilation."""

    lr_scale: Any
    clip: Any
    entropy_weight: Any
    curiosity_weight: Any


class LossSpec(NamedTuple):
    """The settings that are compiled into the loss; runs that agree on them share the code."""

    normalize_advantages: str
    dual_clip: float | None
    value_weight: float
    value_clip: float | None
    kl_weight: float
    target_kl: float | None
    curiosity_loss_weight: float

    @classmethod
    def of(cls, config: PPOConfig) -> "LossSpec":
        return cls._make(getattr(config, name) for name in cls._fields)


class Losses(NamedTuple):
    loss: Float[Array, ""]
    policy_loss: Float[Array, ""]
    value_loss: Float[Array, ""]
    entropy: Float[Array, ""]
    kl: Float[Array, ""]
    clip_fraction: Float[Array, ""]


def ppo_loss(scores: PolicyOutputs, targets: Targets, dials: Dials, spec: LossSpec) -> Losses:
    targets = _standardized(targets, spec)
    valid, log_ratio = targets.valid, scores.log_prob - targets.log_prob
    policy, value = _policy_and_value(scores, targets, dials, spec)
    entropy, kl = masked_mean(scores.entropy, valid), losses.kl_estimate(log_ratio, valid)
    total = policy + spec.value_weight * value - dials.entropy_weight * entropy
    if spec.kl_weight:
        total += spec.kl_weight * kl
    clipped = losses.clip_fraction(log_ratio, clip=dials.clip, valid=valid)
    return Losses(total, policy, value, entropy, kl, clipped)


def review(
    before: PolicyOutputs, after: PolicyOutputs, targets: Targets, dials: Dials, spec: LossSpec
) -> dict[str, Array]:
    """What an update did, measured on its whole rollout."""
    if targets.valid is not None and targets.valid.all():
        targets = targets._replace(valid=None)  # The same means, sooner.
    targets = _standardized(targets, spec)
    old, new = (_policy_and_value(scores, targets, dials, spec) for scores in (before, after))
    return {
        "explained_variance": explained_variance(before.value, targets.value_target, targets.valid),
        "policy_loss_change": new[0] - old[0],
        "value_loss_change": new[1] - old[1],
    }


def _standardized(targets: Targets, spec: LossSpec) -> Targets:
    if spec.normalize_advantages != "minibatch":
        return targets
    return targets._replace(advantage=standardize(targets.advantage, targets.valid))


def _policy_and_value(
    scores: PolicyOutputs, targets: Targets, dials: Dials, spec: LossSpec
) -> tuple[Array, Array]:
    valid, log_ratio = targets.valid, scores.log_prob - targets.log_prob
    policy = losses.policy_loss(
        log_ratio, targets.advantage, clip=dials.clip, dual_clip=spec.dual_clip, valid=valid
    )
    value = losses.value_loss(
        scores.value, targets.value, targets.value_target, clip=spec.value_clip, valid=valid
    )
    return policy, value
