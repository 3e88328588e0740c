"""Choosing devices, and sharding a computation over several."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from surefoot.base.errors import InputError
from surefoot.core.arrays import PyTree

Tree = TypeVar("Tree")

_AXIS = "devices"


@dataclass(frozen=True)
class Devices:
    """Where a run computes: on one device, or data-parallel on several."""

    devices: tuple[jax.Device, ...]

    @classmethod
    def find(cls, name: str, count: int = 1, *, prefer_cpu: bool = False) -> Self:
        """`name` is "cpu", "gpu" or "auto"."""
        if name == "auto":
            found = (prefer_cpu and count == 1 and _visible("cpu")) or _visible(None)
        elif not (found := _visible(name)):
            remedy = "Add cpu to JAX_PLATFORMS" if name == "cpu" else "Install JAX for your GPU"
            raise InputError(
                f"device={name!r} must be one that JAX can see, and it sees only "
                f"{jax.default_backend()}. {remedy}, or try device='auto'."
            )
        if count > len(found):
            platform = found[0].platform
            simulate = f", or simulate more with JAX_NUM_CPU_DEVICES={count}"
            more = simulate if platform == "cpu" else ""
            raise InputError(
                f"devices={count} must be at most the {len(found)} that JAX sees on the "
                f"{platform.upper()}. Try devices={len(found)}{more}."
            )
        return cls(tuple(found[:count]))

    @classmethod
    def host(cls) -> Self:
        """The CPU; or the default device, where JAX_PLATFORMS leaves the CPU out."""
        return cls.find("auto", prefer_cpu=True)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def is_accelerator(self) -> bool:
        return _is_accelerator(self.devices[0])

    @property
    def first(self) -> "Devices":
        """For work that is not sharded."""
        return Devices(self.devices[:1])

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """In this thread, JAX computes here and touches no other device."""
        with jax.default_device(self.devices[0]):
            if len(self.devices) == 1:
                yield
            else:
                with jax.set_mesh(self._mesh):
                    yield

    def put(self, tree: Tree) -> Tree:
        """Copy its arrays to every one of the devices."""
        if len(self.devices) == 1:
            return jax.device_put(tree, self.devices[0])
        return jax.device_put(tree, NamedSharding(self._mesh, PartitionSpec()))

    @cached_property
    def _mesh(self) -> Mesh:
        return Mesh(self.devices, (_AXIS,), axis_types=(AxisType.Auto,))


def targets_accelerator() -> bool:
    """Whether the default device is one. JAX traces again for another, so this may choose code."""
    return _is_accelerator(jax.config.values["jax_default_device"] or jax.default_backend())


def is_sharding() -> bool:
    """Whether the caller is under several `Devices`, in `on_shards` or outside it."""
    return _AXIS in jax.sharding.get_abstract_mesh().axis_names


def shard(tree: Tree, axis: int) -> Tree:
    """Under several `Devices`, split each array along `axis`. XLA adds the reductions."""
    return _constrain(tree, _along(axis))


def replicate(tree: Tree) -> Tree:
    """Under several `Devices`, give each of them the whole of each array."""
    return _constrain(tree, PartitionSpec())


def on_shards(
    function: Callable[..., PyTree], in_axes: PyTree, out_axes: PyTree
) -> Callable[..., PyTree]:
    """Under several `Devices`, each runs `function` on its own part. Axes are as in `vmap`."""
    if not _is_partitioned():
        return function
    in_specs, out_specs = jax.tree.map(_along, (in_axes, out_axes), is_leaf=lambda x: x is None)
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _is_accelerator(device: jax.Device | str) -> bool:
    return getattr(device, "platform", device) != "cpu"


def _visible(platform: str | None) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        if platform is None:
            raise
        return []


def _is_partitioned() -> bool:
    return _AXIS in jax.sharding.get_abstract_mesh().auto_axes


def _along(axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)


def _constrain(tree: Tree, spec: PartitionSpec) -> Tree:
    return jax.lax.with_sharding_constraint(tree, spec) if _is_partitioned() else tree
