"""The peer for meta-RL's speed: second-order MAML (Finn et al. 2017) with PPO, in plain PyTorch.

It takes the tasks one after another, as MAML usually does in PyTorch, and steps the episodes of a
task as one batch. It has no critic: the baseline is the mean return at each time step.
"""

import time
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

TASKS, EPISODES, HORIZON, EPOCHS = 20, 20, 100, 5
LAYER_SIZES = (2, 64, 64, 2)
INNER_LEARNING_RATE, CLIP = 0.1, 0.3

Weights = list[Tensor]
"""The log standard deviation, and then each layer's matrix and bias."""


class Rollout(NamedTuple):
    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    advantages: Tensor


def action_distribution(weights: Weights, observations: Tensor) -> torch.distributions.Normal:
    log_std, *hidden_layers, last_matrix, last_bias = weights
    features = observations
    for matrix, bias in zip(hidden_layers[0::2], hidden_layers[1::2], strict=True):
        features = torch.tanh(linear(features, matrix, bias))
    return torch.distributions.Normal(linear(features, last_matrix, last_bias), log_std.exp())


@torch.no_grad()
def navigate(weights: Weights, goal: Tensor) -> Rollout:
    """A point starts at the origin, and is paid the negative of its distance to the goal."""
    path, actions = torch.zeros(HORIZON + 1, EPISODES, 2), torch.zeros(HORIZON, EPISODES, 2)
    for step in range(HORIZON):
        actions[step] = action_distribution(weights, path[step]).sample()
        path[step + 1] = path[step] + actions[step].clamp(-1, 1) / 10
    rewards = -torch.linalg.vector_norm(path[1:] - goal, dim=-1)
    returns = rewards.sum(0) - rewards.cumsum(0) + rewards
    advantages = returns - returns.mean(dim=1, keepdim=True)
    log_probs = action_distribution(weights, path[:-1]).log_prob(actions).sum(-1)
    return Rollout(path[:-1], actions, log_probs, advantages / advantages.std())


def surrogate_loss(weights: Weights, rollout: Rollout, clip: float | None = None) -> Tensor:
    log_probs = action_distribution(weights, rollout.observations).log_prob(rollout.actions)
    ratio = torch.exp(log_probs.sum(-1) - rollout.log_probs)
    gain = ratio * rollout.advantages
    if clip is not None:
        gain = gain.minimum(ratio.clamp(1 - clip, 1 + clip) * rollout.advantages)
    return -gain.mean()


def inner_step(weights: Weights, support: Rollout, *, second_order: bool) -> Weights:
    loss = surrogate_loss(weights, support)
    gradients = torch.autograd.grad(loss, weights, create_graph=second_order)
    return [w - INNER_LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)]


def meta_update(weights: Weights, optimizer: torch.optim.Optimizer) -> float:
    """One iteration. It returns the mean distance to the goals, after adapting."""
    goals = torch.empty(TASKS, 2).uniform_(-0.5, 0.5)
    supports = [navigate(weights, goal) for goal in goals]
    adapted = (inner_step(weights, support, second_order=False) for support in supports)
    queries = list(map(navigate, adapted, goals))
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        for support, query in zip(supports, queries, strict=True):
            loss = surrogate_loss(inner_step(weights, support, second_order=True), query, CLIP)
            (loss / TASKS).backward()
        optimizer.step()
    ends = torch.stack([query.observations[-1] for query in queries])
    return float(torch.linalg.vector_norm(ends - goals[:, None], dim=-1).mean())


def iteration(seed: int, repeats: int = 5) -> dict[str, object]:
    torch.set_num_threads(1)  # Its operations are too small to gain from more.
    torch.manual_seed(seed)
    layers = list(map(torch.nn.Linear, LAYER_SIZES[:-1], LAYER_SIZES[1:]))
    weights = [torch.zeros(2, requires_grad=True)]
    weights += [weight for layer in layers for weight in (layer.weight, layer.bias)]
    optimizer, times, distances = torch.optim.Adam(weights, lr=1e-3), [], []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        distances.append(meta_update(weights, optimizer))
        times.append(time.perf_counter() - began)
    return {"seconds": median(times[1:]), "distances": distances}
