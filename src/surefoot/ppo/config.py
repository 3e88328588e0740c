"""Every setting of PPO. Each is also a flag and a key of a config file."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Config,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Range,
    Seconds,
    check_names,
    require,
)
from surefoot.ppo.presets import find_preset

Schedule = Literal["constant", "linear", "cosine"]
Width = Annotated[int, Range(at_least=1, at_most=16_384)]

MAX_ROLLOUT_SIZE = 1 << 24


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Config):
    """Settings of PPO. The defaults listed are for a task that has no preset."""

    # Collecting
    num_envs: PositiveInt = 8
    """Copies of the environment, stepped side by side."""
    rollout_steps: PositiveInt = 256
    """Steps that each copy takes before an update."""
    backend: Literal["auto", "compiled", "gymnasium"] = "auto"
    """auto trains on a compiled twin where there is one; gymnasium declines it."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto uses an accelerator only for compiled environments and images."""

    # Optimising
    minibatch_size: PositiveInt = 64
    """Steps in one gradient step. It must divide num_envs x rollout_steps."""
    epochs: PositiveInt = 10
    """Passes over each rollout."""
    learning_rate: Positive = 3e-4
    """Step size of the optimiser (Adam, unless you bring your own)."""
    critic_learning_rate: Annotated[float, Range(above=0, example=0.001)] | None = None
    """Gives the critic an optimiser of its own, with this rate and its own gradient clipping."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rates fall to 0 over the run."""
    max_gradient_norm: Positive | None = 0.5
    """Each optimiser's gradient is scaled down to this norm."""

    # Advantages
    gamma: Fraction = 0.99
    """Discount."""
    gae: bool = True
    """Generalised advantage estimation; without it, plain returns minus the value."""
    gae_lambda: Fraction = 0.95
    """From 0 (trust the critic) to 1 (trust the rewards)."""
    value_target: Literal["gae", "returns"] = "gae"
    """What the critic learns: advantage plus value, or plain discounted returns."""
    normalize_advantages: Literal["minibatch", "rollout", "off"] = "minibatch"
    """Over what advantages are standardised."""
    normalize_rewards: bool = True
    """Divide rewards by the running spread of the discounted return."""

    # The loss
    clip: Positive = 0.2
    """How far the probability ratio may move from 1 and still gain."""
    clip_schedule: Schedule = "constant"
    """How clip falls to 0 over the run."""
    dual_clip: Annotated[float, Range(above=1, example=3)] | None = None
    """Cap on the ratio where the advantage is negative, such as 3."""
    value_weight: NonNegative = 1.0
    """Weight of half the squared value error; 1 equals Stable-Baselines3's vf_coef of 0.5."""
    value_clip: Annotated[float, Range(above=0, example=0.2)] | None = None
    """How far a value may move in one update and still gain, in units of (scaled) return."""
    entropy_weight: NonNegative = 0.0
    """Weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """How entropy_weight falls to 0 over the run."""
    entropy_decay: Fraction = 1.0
    """entropy_weight is also multiplied by this after every update."""
    kl_weight: NonNegative = 0.0
    """Weight of a penalty on the KL divergence from the policy that collected the rollout."""
    target_kl: Annotated[float, Range(above=0, example=0.02)] | None = None
    """An update stops at the first minibatch whose KL is over 1.5 times this."""

    # The policy
    hidden_sizes: tuple[Width, ...] = (64, 64)
    """Widths of the hidden layers."""
    critic_sizes: tuple[Width, ...] = ()
    """Widths of the critic's hidden layers, if they differ."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """Activation of the hidden layers."""
    shared_trunk: bool = False
    """Actor and critic share their hidden layers."""
    initial_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = 0.0
    """Log of the first standard deviation of continuous actions."""
    state_dependent_std: bool = False
    """The network sets the standard deviation for each observation."""
    normalize_observations: bool = True
    """Standardise Box observations by their running mean and variance."""
    rescale_actions: bool = True
    """The policy's -1 and 1 stand for the bounds of a Box action."""
    action_masks: bool = True
    """Obey info["action_mask"] or an action_masks() method, where the environment has one."""
    recurrent: bool = False
    """Give the policy a memory: an LSTM before the hidden layers."""
    lstm_size: Width = 64
    """Width of the LSTM."""
    sequence_length: PositiveInt = 16
    """Consecutive steps that a recurrent policy is trained through."""

    # Curiosity
    curiosity: Literal["forward", "rnd", "ensemble", "custom"] | None = None
    """A bonus for errors about the dynamics, about a random network, or for disagreement."""
    curiosity_weight: NonNegative = 1.0
    """Weight of the bonus, once it is divided by the running spread of its discounted sum."""
    curiosity_schedule: Schedule = "linear"
    """How curiosity_weight falls to 0 over the run."""
    extrinsic_weight: NonNegative = 1.0
    """Weight of the environment's own reward; 0 leaves pure exploration."""
    curiosity_target: Literal["difference", "next"] = "difference"
    """What a dynamics model predicts: the change in the observation, or the next one."""
    curiosity_learning_rate: Positive | None = 1e-3
    """Rate of the model's own optimiser; None trains it with the policy's, in the same steps."""
    curiosity_epochs: PositiveInt = 2
    """Passes that the model's own optimiser makes over each rollout."""
    curiosity_loss_weight: NonNegative = 0.5
    """Weight of the model's loss."""
    curiosity_hidden_sizes: tuple[Width, ...] = (64, 64)
    """Widths of the model's hidden layers."""
    ensemble_size: Annotated[int, Range(at_least=2, at_most=100)] = 5
    """Models in the ensemble."""

    # Slow or flaky simulators
    workers: NonNegativeInt = 0
    """Processes that share the copies of the environment; 0 steps them in this one."""
    step_timeout: Seconds | None = None
    """Seconds that a worker may take over one step of one copy; ten minutes if unset."""
    worker_restarts: NonNegativeInt = 0
    """How many times in all a worker that raised, died or hung is replaced."""
    checkpoint_seconds: NonNegative = 60.0
    """Time between checkpoints; 0 saves after every update."""
    max_seconds: Seconds | None = None
    """Stop when another update would end later than this. The run can be resumed."""

    # Watching
    eval_every: Annotated[int, Range(at_least=1, example=20_000)] | None = None
    """Steps between evaluations; if unset, a tenth of the run but at least 20,000."""
    eval_episodes: NonNegativeInt = 10
    """Episodes in each evaluation; 0 turns evaluation off."""
    eval_max_steps: PositiveInt = 10_000
    """An evaluation episode that has not ended is cut here."""
    info_keys: tuple[str, ...] = ()
    """Entries of each evaluation episode's last info to log."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in the run folder."""

    @classmethod
    def preset(cls, env: str, **changes: Any) -> Self:
        """The tuned settings for a known task, with `changes` applied."""
        check_names(changes, cls.names(), where="PPOConfig")
        return cls(**(find_preset(env).settings | changes))

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes()
        workers = self.workers
        rule = f"be at least workers={workers}, as each worker needs an environment"
        require(self.num_envs >= workers, "num_envs", self.num_envs, rule, workers)
        for name in ("step_timeout", "worker_restarts"):
            rule = f"be at least 1 for {name}, as only another process can be stopped and replaced"
            require(workers > 0 or not getattr(self, name), "workers", workers, rule, 1)

    def check_sequences(self) -> None:
        """The rules for a policy with memory, whose minibatches are made of whole sequences."""
        length, steps, size = self.sequence_length, self.rollout_steps, self.minibatch_size
        rule = f"divide both rollout_steps={steps} and minibatch_size={size}"
        fix = _nearest_divisor(math.gcd(steps, size), length)
        require(steps % length == size % length == 0, "sequence_length", length, rule, fix)

    def _check_sizes(self) -> None:
        size, part = self.rollout_size, self.minibatch_size
        rule = f"keep num_envs x rollout_steps = {size:,} within {MAX_ROLLOUT_SIZE:,}"
        require(size <= MAX_ROLLOUT_SIZE, "rollout_steps", self.rollout_steps, rule, 256)
        rule = f"divide num_envs x rollout_steps = {self.num_envs} x {self.rollout_steps} = {size}"
        require(size % part == 0, "minibatch_size", part, rule, _nearest_divisor(size, part))
        shareable = not (self.shared_trunk and self.critic_sizes)
        require(shareable, "critic_sizes", self.critic_sizes, "be empty with shared_trunk", ())
        if self.recurrent:
            self.check_sequences()


def _nearest_divisor(number: int, near: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return min(small + [number // d for d in small], key=lambda d: abs(math.log(d / near)))
