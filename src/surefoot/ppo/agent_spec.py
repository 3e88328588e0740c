"""The shape of an agent: everything about it that training does not change."""

import dataclasses
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from surefoot.base.errors import InputError
from surefoot.core.arrays import Array
from surefoot.envs.actions import ActionLayout
from surefoot.envs.observations import ObservationLayout, image_shape
from surefoot.envs.spaces import KeyPath, leaves, options, space_from_json, space_to_json
from surefoot.envs.vec_env import VecEnvOptions
from surefoot.ppo.config import PPOConfig

IMAGE_SETTINGS = ("cnn", "shared_encoder")
SHAPE_SETTINGS = (
    "hidden_sizes",
    "critic_sizes",
    "activation",
    "shared_trunk",
    "state_dependent_std",
    "normalize_observations",
    "rescale_actions",
    "recurrent",
    "lstm_size",
    *IMAGE_SETTINGS,
)
"""The settings that a set of weights is tied to."""


@dataclass(frozen=True, kw_only=True)
class AgentSpec:
    """Hashable and equal by value, so that agents of one shape share their compiled code."""

    observation_json: str
    action_json: str
    masked: bool
    """Whether training had masks."""
    action_masks: bool
    """Whether to obey them where there are any."""
    custom_network: bool
    hidden_sizes: tuple[int, ...]
    critic_sizes: tuple[int, ...]
    activation: str
    shared_trunk: bool
    state_dependent_std: bool
    normalize_observations: bool
    rescale_actions: bool
    recurrent: bool
    lstm_size: int
    # These defaults describe a policy that was saved before the field existed.
    cnn: str = "small"
    shared_encoder: bool = False
    mask_in_observation: bool = False
    """Whether the agent itself obeys observation["action_mask"]."""

    @classmethod
    def of(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: PPOConfig,
        *,
        masked: bool = False,
        custom_network: bool = False,
    ) -> Self:
        spec = cls(
            observation_json=json.dumps(space_to_json(observation_space)),
            action_json=json.dumps(space_to_json(action_space)),
            masked=masked,
            action_masks=config.action_masks,
            custom_network=custom_network,
            **{name: getattr(config, name) for name in SHAPE_SETTINGS},
        )
        has_mask = spec.observations.find_mask(spec.actions.options) is not None
        return dataclasses.replace(spec, mask_in_observation=has_mask and config.action_masks)

    @cached_property
    def observations(self) -> ObservationLayout:
        return ObservationLayout(space_from_json(json.loads(self.observation_json)))

    @cached_property
    def actions(self) -> ActionLayout:
        space = space_from_json(json.loads(self.action_json))
        return ActionLayout(space, rescale=self.rescale_actions)

    @cached_property
    def mask_path(self) -> KeyPath | None:
        """The leaf of the observation that the agent obeys as a mask."""
        options = self.actions.options
        return self.observations.find_mask(options) if self.mask_in_observation else None

    def full_mask(self, observation: Array, mask: Array | None) -> Array | None:
        """`mask`, together with any that the packed `observation` holds."""
        if self.mask_path is None:
            return mask
        layout = self.observations
        observed = layout.vector(observation)[..., layout.columns[self.mask_path]] != 0
        return observed if mask is None else observed & mask

    @property
    def vec_env_options(self) -> VecEnvOptions:
        return VecEnvOptions(self.rescale_actions, self.action_masks)

    @property
    def outputs(self) -> int:
        """The actor's outputs: means, then logits, then any state-dependent log-stds."""
        actions = self.actions
        return actions.continuous * (2 if self.state_dependent_std else 1) + actions.options

    def check_fits(
        self, observations: ObservationLayout, actions: ActionLayout, label: str
    ) -> None:
        """Refuse an environment whose spaces differ by more than their bounds."""
        for role, ours, theirs in (
            ("observation", self.observations.space, observations.space),
            ("action", self.actions.space, actions.space),
        ):
            if space_signature(ours) != space_signature(theirs):
                raise InputError(
                    f"The policy's {role} space is {ours}, but that of {label} is {theirs}. "
                    "Only the bounds may differ; the order of a Dict's keys counts too."
                )

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for role in ("observation", "action"):
            fields[f"{role}_space"] = json.loads(fields.pop(f"{role}_json"))
        return fields

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in saved.items()
        }
        for role in ("observation", "action"):
            fields[f"{role}_json"] = json.dumps(fields.pop(f"{role}_space"))
        return cls(**fields)


def space_signature(space: Space[Any]) -> list[Any]:
    """What a network's inputs or outputs depend on: all of a space but its bounds and dtypes."""
    return [
        (
            path,
            part.shape,
            image_shape(part) if isinstance(part, Box) else np.array(options(part)).tolist(),
        )
        for path, part in leaves(space, "space")
    ]
