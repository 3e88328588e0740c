"""Every setting of PPO. Each is also a flag and a key of a config file."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self

from surefoot.base.checks import (
    Config,
    Range,
    check_names,
    check_ranges,
    check_widths,
    convert_fields,
    require,
)
from surefoot.ppo.presets import find_preset

Schedule = Literal["constant", "linear", "cosine"]

MAX_ROLLOUT_SIZE = 1 << 24
MAX_WIDTH = 1 << 14


@dataclass(frozen=True, kw_only=True)
class PPOConfig(Config):
    """Settings of PPO. The defaults listed are for a task that has no preset."""

    # Collecting
    num_envs: int = 8
    """Copies of the environment, stepped side by side."""
    rollout_steps: int = 256
    """Steps that each copy takes before an update."""
    backend: Literal["auto", "compiled", "gymnasium"] = "auto"
    """auto trains on a compiled twin where there is one; gymnasium declines it."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto uses an accelerator only for compiled environments and images."""

    # Optimising
    minibatch_size: int = 64
    """Steps in one gradient step. It must divide num_envs x rollout_steps."""
    epochs: int = 10
    """Passes over each rollout."""
    learning_rate: float = 3e-4
    """Step size of the optimiser (Adam, unless you bring your own)."""
    critic_learning_rate: float | None = None
    """Gives the critic an optimiser of its own, with this rate and its own gradient clipping."""
    learning_rate_schedule: Schedule = "constant"
    """How the learning rates fall to 0 over the run."""
    max_gradient_norm: float | None = 0.5
    """Each optimiser's gradient is scaled down to this norm."""

    # Advantages
    gamma: float = 0.99
    """Discount."""
    gae: bool = True
    """Generalised advantage estimation; without it, plain returns minus the value."""
    gae_lambda: float = 0.95
    """From 0 (trust the critic) to 1 (trust the rewards)."""
    value_target: Literal["gae", "returns"] = "gae"
    """What the critic learns: advantage plus value, or plain discounted returns."""
    normalize_advantages: Literal["minibatch", "rollout", "off"] = "minibatch"
    """Over what advantages are standardised."""
    normalize_rewards: bool = True
    """Divide rewards by the running spread of the discounted return."""

    # The loss
    clip: float = 0.2
    """How far the probability ratio may move from 1 and still gain."""
    clip_schedule: Schedule = "constant"
    """How clip falls to 0 over the run."""
    dual_clip: float | None = None
    """Cap on the ratio where the advantage is negative, such as 3."""
    value_weight: float = 1.0
    """Weight of half the squared value error; 1 equals Stable-Baselines3's vf_coef of 0.5."""
    value_clip: float | None = None
    """How far a value may move in one update and still gain, in units of (scaled) return."""
    entropy_weight: float = 0.0
    """Weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """How entropy_weight falls to 0 over the run."""
    entropy_decay: float = 1.0
    """entropy_weight is also multiplied by this after every update."""
    kl_weight: float = 0.0
    """Weight of a penalty on the KL divergence from the policy that collected the rollout."""
    target_kl: float | None = None
    """An update stops at the first minibatch whose KL is over 1.5 times this."""

    # The policy
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of the hidden layers."""
    critic_sizes: tuple[int, ...] = ()
    """Widths of the critic's hidden layers, if they differ."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """Activation of the hidden layers."""
    shared_trunk: bool = False
    """Actor and critic share their hidden layers."""
    initial_log_std: float = 0.0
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
    lstm_size: int = 64
    """Width of the LSTM."""
    sequence_length: int = 16
    """Consecutive steps that a recurrent policy is trained through."""

    # Curiosity
    curiosity: Literal["forward", "rnd", "ensemble", "custom"] | None = None
    """A bonus for errors about the dynamics, about a random network, or for disagreement."""
    curiosity_weight: float = 1.0
    """Weight of the bonus, once it is divided by the running spread of its discounted sum."""
    curiosity_schedule: Schedule = "linear"
    """How curiosity_weight falls to 0 over the run."""
    extrinsic_weight: float = 1.0
    """Weight of the environment's own reward; 0 leaves pure exploration."""
    curiosity_target: Literal["difference", "next"] = "difference"
    """What a dynamics model predicts: the change in the observation, or the next one."""
    curiosity_learning_rate: float | None = 1e-3
    """Rate of the model's own optimiser; None trains it with the policy's, in the same steps."""
    curiosity_epochs: int = 2
    """Passes that the model's own optimiser makes over each rollout."""
    curiosity_loss_weight: float = 0.5
    """Weight of the model's loss."""
    curiosity_hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of the model's hidden layers."""
    ensemble_size: int = 5
    """Models in the ensemble."""

    # Slow or flaky simulators
    workers: int = 0
    """Processes that share the copies of the environment; 0 steps them in this one."""
    step_timeout: float | None = None
    """Seconds that a worker may take over one step of one copy; ten minutes if unset."""
    worker_restarts: int = 0
    """How many times in all a worker that raised, died or hung is replaced."""
    checkpoint_seconds: float = 60.0
    """Time between checkpoints; 0 saves after every update."""
    max_seconds: float | None = None
    """Stop when another update would end later than this. The run can be resumed."""

    # Watching
    eval_every: int | None = None
    """Steps between evaluations; if unset, a tenth of the run but at least 20,000."""
    eval_episodes: int = 10
    """Episodes in each evaluation; 0 turns evaluation off."""
    eval_max_steps: int = 10_000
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
        convert_fields(self)
        check_ranges(self, _RANGES)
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
        for name in (
            "hidden_sizes",
            "curiosity_hidden_sizes",
            *["critic_sizes"] * bool(self.critic_sizes),
        ):
            check_widths(self, name, MAX_WIDTH)
        shareable = not (self.shared_trunk and self.critic_sizes)
        require(shareable, "critic_sizes", self.critic_sizes, "be empty with shared_trunk", ())
        if self.recurrent:
            self.check_sequences()


_RANGES: list[Range] = [
    ("num_envs rollout_steps minibatch_size epochs", lambda x: x >= 1, "be at least 1", 1),
    ("sequence_length eval_every eval_max_steps", lambda x: x >= 1, "be at least 1", 20_000),
    ("curiosity_epochs", lambda x: x >= 1, "be at least 1", 1),
    ("curiosity_learning_rate", lambda x: x > 0, "be above 0", 1e-3),
    (
        "curiosity_weight extrinsic_weight curiosity_loss_weight",
        lambda x: x >= 0,
        "be at least 0",
        0,
    ),
    ("ensemble_size", lambda x: 2 <= x <= 100, "be from 2 to 100", 5),
    ("lstm_size", lambda x: 1 <= x <= MAX_WIDTH, f"be from 1 to {MAX_WIDTH:,}", 64),
    ("gamma gae_lambda entropy_decay", lambda x: 0 <= x <= 1, "be from 0 to 1", 1),
    ("learning_rate critic_learning_rate", lambda x: x > 0, "be above 0", 1e-3),
    ("max_gradient_norm clip value_clip", lambda x: x > 0, "be above 0", 0.2),
    ("target_kl", lambda x: x > 0, "be above 0", 0.02),
    ("step_timeout max_seconds", lambda x: x > 0, "be above 0", 60),
    ("dual_clip", lambda x: x > 1, "be above 1", 3),
    ("initial_log_std", lambda x: -20 <= x <= 20, "be from -20 to 20", 0),
    ("value_weight entropy_weight kl_weight", lambda x: x >= 0, "be at least 0", 0),
    (
        "workers worker_restarts checkpoint_seconds eval_episodes",
        lambda x: x >= 0,
        "be at least 0",
        0,
    ),
]


def _nearest_divisor(number: int, near: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return min(small + [number // d for d in small], key=lambda d: abs(math.log(d / near)))
