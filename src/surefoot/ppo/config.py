"""The hyperparameters of PPO. Each is also a flag and a key of a config file."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from surefoot.base.checks import (
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Range,
    Seconds,
    apply_settings,
    require,
)
from surefoot.ppo.presets import find_preset
from surefoot.runs.config import RunConfig

Schedule = Literal["constant", "linear", "cosine", "cooldown"]
MAX_WIDTH = 16_384
Width = Annotated[int, Range(at_least=1, at_most=MAX_WIDTH)]

MAX_ROLLOUT_SIZE = 1 << 24


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RunConfig):
    """PPO's hyperparameters. The defaults listed are for a task that has no preset."""

    # Collecting
    num_envs: PositiveInt = 8
    """The number of copies of the environment, which are stepped together."""
    rollout_steps: PositiveInt = 256
    """The number of steps that each copy takes before an update."""
    stagger_resets: bool = True
    """If a Python environment's time limit is over rollout_steps, cut the copies' first episodes to
    different lengths, so that their starts are spread over the rollouts."""
    backend: Literal["auto", "compiled", "gymnasium"] = "auto"
    """With auto, training uses the environment's JAX implementation if there is one."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """With auto, an accelerator is used only for compiled environments and images."""
    devices: PositiveInt = 1
    """The number of devices that share the environments and each minibatch."""

    # Optimising
    minibatch_size: PositiveInt = 64
    """The number of samples in one gradient step. It must divide num_envs x rollout_steps."""
    epochs: PositiveInt = 10
    """The number of passes over each rollout."""
    learning_rate: Positive = 5e-4
    """The learning rate of the optimiser, which is Adam unless you bring your own."""
    critic_learning_rate: Annotated[float, Range(above=0, example=0.001)] | None = None
    """Gives the critic an optimiser of its own, with this rate and its own gradient clipping."""
    learning_rate_schedule: Schedule = "cooldown"
    """How the learning rates decay to 0 over the run; cooldown is linear in its last 40%."""
    max_gradient_norm: Positive | None = 0.5
    """Each optimiser's gradient is scaled down to this norm."""

    # Advantages
    gamma: Fraction = 0.99
    """The discount factor."""
    gae: bool = True
    """Use generalised advantage estimation. Otherwise the advantage is return minus value."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, from 0 (one-step TD errors) to 1 (Monte Carlo returns)."""
    value_target: Literal["gae", "returns"] = "gae"
    """What the critic learns: advantage plus value, or plain discounted returns."""
    normalize_advantages: Literal["minibatch", "rollout", "off"] = "rollout"
    """Standardise the advantages in each minibatch, over the whole rollout, or not at all."""
    normalize_rewards: bool = True
    """Divide rewards by the running standard deviation of the discounted return."""

    # The loss
    clip: Positive = 0.2
    """The clip range: how far the probability ratio may move from 1 and still gain."""
    clip_schedule: Schedule = "constant"
    """How clip decays to 0 over the run."""
    dual_clip: Annotated[float, Range(above=1, example=3)] | None = None
    """An upper bound on the ratio where the advantage is negative, such as 3."""
    value_weight: NonNegative = 1.0
    """The weight of half the squared value error; 1 equals SB3's vf_coef of 0.5."""
    value_clip: Annotated[float, Range(above=0, example=0.2)] | None = None
    """How far a value may move in one update and still gain, in units of (scaled) return."""
    entropy_weight: NonNegative = 0.003
    """The weight of the entropy bonus."""
    entropy_schedule: Schedule = "constant"
    """How entropy_weight decays to 0 over the run."""
    entropy_decay: Fraction = 1.0
    """entropy_weight is also multiplied by this after every update."""
    kl_weight: NonNegative = 0.0
    """The weight of a penalty on the KL divergence from the policy that collected the rollout."""
    target_kl: Annotated[float, Range(above=0, example=0.02)] | None = None
    """An update stops at the first minibatch whose KL is over 1.5 times this."""

    # The policy
    hidden_sizes: tuple[
        Annotated[int, Range(at_least=1, at_most=MAX_WIDTH, may_be_empty=True)], ...
    ] = (64, 64)
    """The widths of the hidden layers. After the nature or impala CNN there may be none."""
    critic_sizes: tuple[Width, ...] = ()
    """The widths of the critic's hidden layers, if they differ."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """The activation function of the hidden layers."""
    shared_trunk: bool = False
    """Actor and critic share their hidden layers."""
    cnn: Literal["small", "nature", "impala"] = "small"
    """The convolutional network that reads each image, before the hidden layers."""
    shared_encoder: bool = True
    """Actor and critic share that network."""
    initial_log_std: Annotated[float, Range(at_least=-20, at_most=20)] = -0.25
    """The log of the initial standard deviation of continuous actions."""
    min_log_std: Annotated[float, Range(at_least=-20, at_most=20, example=-1.5)] | None = -1.5
    """The learned constant log-std does not fall past this. One that starts below is left free."""
    max_log_std: Annotated[float, Range(at_least=-20, at_most=20, example=2)] | None = 2.0
    """The learned constant log-std does not rise past this. One that starts above is left free."""
    state_dependent_std: bool = False
    """The network adds to the log standard deviation, by an amount for each observation."""
    normalize_observations: bool = True
    """Standardise Box observations by their running mean and variance."""
    rescale_actions: bool = True
    """The policy's -1 and 1 stand for the bounds of a Box action."""
    action_masks: bool = True
    """Obey info["action_mask"] or an action_masks() method, where the environment has one."""
    recurrent: bool = False
    """Make the policy recurrent, with an LSTM before the hidden layers."""
    lstm_size: Width = 64
    """The width of the LSTM."""
    sequence_length: PositiveInt = 16
    """The number of steps of backpropagation through time, for a recurrent policy."""

    # Curiosity
    curiosity: Literal["forward", "rnd", "ensemble", "custom"] | None = None
    """An intrinsic reward, from a forward model, random network distillation or an ensemble."""
    curiosity_weight: NonNegative = 1.0
    """The weight of the intrinsic reward, after it is normalised as rewards are."""
    curiosity_schedule: Schedule = "linear"
    """How curiosity_weight decays to 0 over the run."""
    extrinsic_weight: NonNegative = 1.0
    """The weight of the environment's own reward; 0 leaves pure exploration."""
    curiosity_target: Literal["difference", "next"] = "difference"
    """What a dynamics model predicts: the change in the observation, or the next one."""
    curiosity_learning_rate: Positive | None = 1e-3
    """The rate of the model's own optimiser. With None, the policy's optimiser trains it."""
    curiosity_epochs: PositiveInt = 2
    """The number of passes that the model's own optimiser makes over each rollout."""
    curiosity_loss_weight: NonNegative = 0.5
    """The weight of the model's loss."""
    curiosity_hidden_sizes: tuple[Width, ...] = (64, 64)
    """The widths of the model's hidden layers."""
    ensemble_size: Annotated[int, Range(at_least=2, at_most=100)] = 5
    """The number of models in the ensemble."""

    # Slow or flaky simulators
    workers: NonNegativeInt | None = None
    """The number of processes that step the environments; 0 for this one alone. If unset, workers
    share the work with this process where that is faster."""
    step_timeout: Seconds | None = None
    """How many seconds a worker may take over one step of one copy; ten minutes if unset."""
    worker_restarts: NonNegativeInt = 0
    """How many times in all a worker that raised, died or hung is restarted."""
    checkpoint_seconds: NonNegative = 60.0
    """The time between checkpoints. With 0, one is saved after every update."""

    # Evaluation
    eval_every: Annotated[int, Range(at_least=1, example=20_000)] | None = None
    """The number of steps between evaluations; if unset, a tenth of the run or 20,000 if more."""
    eval_episodes: NonNegativeInt = 10
    """The number of episodes in each evaluation; 0 turns evaluation off."""
    eval_max_steps: PositiveInt = 10_000
    """An evaluation episode that has not ended is cut here."""
    end_on_best: bool = True
    """End on the best policy in evaluation, not the last, if a larger evaluation confirms it."""
    info_keys: tuple[str, ...] = ()
    """The entries of each episode's last info to log, in training and in evaluation."""

    @classmethod
    def preset(cls, env: str, **changes: Any) -> Self:
        """The tuned settings for a known task, with `changes` applied."""
        preset = find_preset(env).settings
        return apply_settings(cls, None, changes, where="PPOConfig", preset=preset)

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_steps

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_sizes()
        has_layers = bool(self.hidden_sizes) or self.cnn != "small"
        require(has_layers, "hidden_sizes", (), "hold one or more numbers", (64, 64))
        workers = self.workers or 0
        rule = f"be at least workers={workers}, as each worker needs an environment"
        require(self.num_envs >= workers, "num_envs", self.num_envs, rule, workers)
        for name in ("step_timeout", "worker_restarts"):
            rule = f"be at least 1 for {name}, as only another process can be stopped and replaced"
            require(workers > 0 or not getattr(self, name), "workers", self.workers, rule, 1)

    def check_sequences(self) -> None:
        """The rules for a recurrent policy, whose minibatches are made of whole sequences."""
        length, steps, size = self.sequence_length, self.rollout_steps, self.minibatch_size
        rule = f"divide both rollout_steps={steps} and minibatch_size={size}"
        fix = _nearest_divisor(math.gcd(steps, size), length)
        require(steps % length == size % length == 0, "sequence_length", length, rule, fix)
        count = size // length
        rule = f"divide the {count} sequences in a minibatch"
        fix = math.gcd(count, self.devices)
        require(count % self.devices == 0, "devices", self.devices, rule, fix)

    def _check_sizes(self) -> None:
        size, part = self.rollout_size, self.minibatch_size
        rule = f"keep num_envs x rollout_steps = {size:,} within {MAX_ROLLOUT_SIZE:,}"
        require(size <= MAX_ROLLOUT_SIZE, "rollout_steps", self.rollout_steps, rule, 256)
        rule = f"divide num_envs x rollout_steps = {self.num_envs} x {self.rollout_steps} = {size}"
        require(size % part == 0, "minibatch_size", part, rule, _nearest_divisor(size, part))
        common = math.gcd(self.num_envs, part)
        rule = f"divide both num_envs={self.num_envs} and minibatch_size={part}"
        fix = _nearest_divisor(common, self.devices)
        require(common % self.devices == 0, "devices", self.devices, rule, fix)
        shareable = not (self.shared_trunk and self.critic_sizes)
        require(shareable, "critic_sizes", self.critic_sizes, "be empty with shared_trunk", ())
        if self.recurrent:
            self.check_sequences()


def _nearest_divisor(number: int, near: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return min(small + [number // d for d in small], key=lambda d: abs(math.log(d / near)))
