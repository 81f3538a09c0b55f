"""Changing the dtype and device of any TorchRL spec."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torchrl import data as stock
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.arrays import FLOAT32_MAX, describe_first, round_bounds
from torchrl_devicekit.core.devices import HOST, DeviceLike, resolve_device
from torchrl_devicekit.core.dtypes import DOWNCAST, to_numpy_dtype
from torchrl_devicekit.core.keys import Key, KeyPath, as_key, as_path
from torchrl_devicekit.core.transfer import require_dtype
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.specs.box import is_box, make_box_spec, read_bounds

_OUTPUTS = {"full_observation_spec", "full_reward_spec", "full_state_spec"}
# Not a Python float, which NumPy would cast to the float16 that it is compared with, and overflow.
_REACH = np.float64(FLOAT32_MAX)


class SingleMultiCategorical(stock.MultiCategorical):
    """A ``MultiCategorical`` of one part, whose samples keep that dimension.

    The stock class has ``remove_singleton=False`` for this, but loses it in each ``clone`` and ``to``.
    """

    def rand(self, shape: torch.Size | None = None) -> torch.Tensor:
        """Return a sample that ends in the spec's shape."""
        return super().rand(shape).reshape(*(shape or ()), *self.shape)


def safe_spec(spec: TensorSpec, device: DeviceLike) -> TensorSpec:
    """Downcast a spec on the host, and then move it to a device. TorchRL's ``spec.to`` moves first, and fails on MPS.

    Args:
        spec: Any TorchRL spec. It is not changed.
        device: A device, or ``"auto"``.

    Returns:
        A copy in which, on every device, float64 is float32, and uint16 and wider are signed. Bounds are rounded
        inward, so that a sample is legal in the original. A bound beyond float32's range counts as absent.

    Example:
        >>> safe_spec(Bounded(-0.1, 0.1, (1,), dtype=torch.float64), "cpu").space.high.item() < 0.1
        True
    """
    if not isinstance(spec, TensorSpec):
        raise DeviceKitError(f"safe_spec got a {type(spec).__name__}, expected a TorchRL spec. See spec_from_space.")
    return downcast_spec(spec, DOWNCAST, resolve_device(device))


def downcast_spec(spec: TensorSpec, dtypes: Mapping[torch.dtype, torch.dtype], device: torch.device) -> TensorSpec:
    """:func:`safe_spec` with a choice of the dtypes to replace."""

    def downcast(key: Key, leaf: TensorSpec) -> TensorSpec:
        # In a whole env's specs the outputs can be told apart, and their bounds must round as their data does.
        inward = _OUTPUTS.isdisjoint(as_path(key))
        return _move_leaf(key, retype(leaf, dtypes.get(leaf.dtype, leaf.dtype), key, inward=inward), device)

    return map_spec(spec, downcast, device)


def move_spec(spec: TensorSpec, device: torch.device) -> TensorSpec:
    """A copy of ``spec`` on ``device``; a dtype that the device lacks is an error that names the key."""
    return map_spec(spec, lambda key, leaf: _move_leaf(key, leaf, device), device)


def map_spec(
    spec: TensorSpec,
    change: Callable[[Key, TensorSpec], TensorSpec],
    device: torch.device | None = None,
    path: KeyPath = (),
) -> TensorSpec:
    """Rebuild ``spec`` from ``change(key, leaf)`` of each leaf. Composites go to ``device``, if it is given."""
    if isinstance(spec, (stock.Stacked, stock.StackedComposite)):
        return type(spec)(*(map_spec(part, change, device, path) for part in spec.unbind(spec.dim)), dim=spec.dim)
    if isinstance(spec, Composite):
        return type(spec)(
            {name: None if sub is None else map_spec(sub, change, device, (*path, name)) for name, sub in spec.items()},
            shape=spec.shape,
            device=device or spec.device,
            data_cls=spec.data_cls,
            step_mdp_static=spec.step_mdp_static,
            names=spec.names if any(spec.names) else None,
        )
    if isinstance(spec, stock.Choice) and isinstance(torchrl_compat.get_choices(spec)[0], TensorSpec):
        return stock.Choice([map_spec(choice, change, device, path) for choice in torchrl_compat.get_choices(spec)])
    changed = change(as_key(path) if path else "the spec", spec)
    # A Composite writes its batch size into the leaves that it is given.
    return spec.clone() if changed is spec else changed


def retype(leaf: TensorSpec, dtype: torch.dtype, key: Key, *, inward: bool) -> TensorSpec:
    """``leaf`` in ``dtype``, on the device that it has. See ``round_bounds`` for ``inward``."""
    if isinstance(leaf, (stock.NonTensor, stock.Choice)) or (leaf.dtype == dtype and not _samples_badly(leaf)):
        return leaf
    if not is_box(leaf):
        changed = leaf.clone()
        changed.dtype = dtype
        return changed
    if isinstance(leaf, Unbounded) and (leaf.dtype.is_floating_point or leaf.dtype.is_complex):
        return Unbounded(leaf.shape, device=leaf.device, dtype=dtype, domain=leaf.domain)
    low, high = read_bounds(leaf)
    if dtype == torch.float32:
        if inward and (beyond := (low > _REACH) | (high < -_REACH)).any():
            raise DeviceKitError(
                f"{key!r} starts at {describe_first(low, beyond)}, so no float32 lies within its bounds. "
                "Rescale it in the env.",
                code="overflow",
                key=key,
            )
        low, high = round_bounds(low, high, inward=inward)
    elif not dtype.is_floating_point:
        largest = low.dtype.type(min(np.iinfo(to_numpy_dtype(dtype)).max, np.iinfo(low.dtype).max))
        low, high = (np.minimum(bound, largest).astype(to_numpy_dtype(dtype)) for bound in (low, high))
    return make_box_spec(low, high, leaf.shape, dtype).to(leaf.device or HOST)


def _samples_badly(leaf: TensorSpec) -> bool:
    if not isinstance(leaf, Bounded) or not leaf.dtype.is_floating_point:
        return False
    return not (leaf.space.high - leaf.space.low).isfinite().all()


def _move_leaf(key: Key, leaf: TensorSpec, device: torch.device) -> TensorSpec:
    if not isinstance(leaf, (stock.NonTensor, stock.Choice)):
        path = tuple(name for name in as_path(key) if not (name.startswith("full_") and name.endswith("_spec")))
        require_dtype(as_key(path), leaf.dtype, device)
    moved = leaf.to(device)
    if type(moved) is stock.MultiCategorical and moved.shape == (1,):
        moved = SingleMultiCategorical(moved.nvec, device=moved.device, dtype=moved.dtype, mask=moved.mask)
    if getattr(leaf, "mask", None) is not None and moved.mask is None:
        moved.update_mask(leaf.mask.to(device))  # Categorical.to drops it.
    return moved
