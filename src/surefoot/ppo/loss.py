"""PPO's loss on a set of samples."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from surefoot.core import losses
from surefoot.core.statistics import masked_mean, standardize
from surefoot.ppo.agent import Output
from surefoot.ppo.config import PPOConfig


class Targets(NamedTuple):
    """What is fixed for each sample while an update runs."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    advantage: Float[Array, "*batch"]
    value_target: Float[Array, "*batch"]
    valid: Bool[Array, "*batch"]


class Scores(NamedTuple):
    """What an agent makes of each sample now."""

    log_prob: Float[Array, "*batch"]
    value: Float[Array, "*batch"]
    entropy: Float[Array, "*batch"]

    @classmethod
    def of(cls, output: Output, action: Array) -> "Scores":
        distribution = output.distribution
        return cls(distribution.log_prob(action), output.value, distribution.entropy())


class Dials(NamedTuple):
    """The settings that schedules move. They are arguments, so that moving them compiles nothing."""

    rate_share: Any
    clip: Any
    entropy_weight: Any


class Losses(NamedTuple):
    loss: Float[Array, ""]
    policy_loss: Float[Array, ""]
    value_loss: Float[Array, ""]
    entropy: Float[Array, ""]
    kl: Float[Array, ""]
    clip_fraction: Float[Array, ""]


def ppo_loss(scores: Scores, targets: Targets, dials: Dials, config: PPOConfig) -> Losses:
    valid, advantage = targets.valid, targets.advantage
    if config.normalize_advantages == "minibatch":
        advantage = standardize(advantage, valid)
    log_ratio = scores.log_prob - targets.log_prob
    policy = losses.policy_loss(
        log_ratio, advantage, clip=dials.clip, dual_clip=config.dual_clip, valid=valid
    )
    value = losses.value_loss(
        scores.value, targets.value, targets.value_target, clip=config.value_clip, valid=valid
    )
    entropy, kl = masked_mean(scores.entropy, valid), losses.kl_estimate(log_ratio, valid)
    total = policy + config.value_weight * value - dials.entropy_weight * entropy
    if config.kl_weight:
        total += config.kl_weight * kl
    clipped = losses.clip_fraction(log_ratio, clip=dials.clip, valid=valid)
    return Losses(total, policy, value, entropy, kl, clipped)
