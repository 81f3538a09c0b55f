"""``DeviceCast``: the one place where data is transferred between the host and a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
import torchrl.envs as stock
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import nn
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.devices import HOST, DeviceLike, resolve_device, supported_dtypes
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import UploadCache, move, move_tensordict, require_dtype
from torchrl_devicekit.specs import move_spec
from torchrl_devicekit.transforms import chain
from torchrl_devicekit.transforms.chain import PlannedTransform, TransformList, flatten_specs

# What empty_cache() makes, with "mirror" as the releases' name for the upload cache. "_sync_device" is a function that
# only the stock class's hooks call, and under `simulate` it is one of the simulated device's.
_UNPICKLED = ("epoch", "upload_cache", "mirror", "_input", "_sync_device")


@dataclass
class _Sides:
    """What the cast needs to know of its env at each step."""

    host: torch.device
    #: The keys that need no download if they have not changed since their upload.
    read_only: set[Key]
    #: Whether any transform comes after the cast.
    followed: bool
    #: The specs of the counts that the host side's StepCounters keep.
    counters: dict[Key, TensorSpec]


class DeviceCast(PlannedTransform[_Sides], stock.DeviceCastTransform):
    """Moves an env's outputs and specs to a device, and its actions, state and reset masks back to the host.

    The transforms before it keep their state on the host, and those after it on the device. Tensors are transferred
    in one copy for each dtype. A dtype that the device lacks is an error that names the key, so put a
    ``DoubleToFloat`` first. It replaces TorchRL's ``DeviceCastTransform``, and takes the same arguments.

    Args:
        device: The device to move to, or ``"auto"``.
        orig_device: Where inputs go back to, if the env before the cast has no device. The default is the CPU.
        in_keys: The outputs to move. Without this and ``in_keys_inv``, it moves everything.
        out_keys: The keys to write the moved outputs to. The default is ``in_keys``.
        in_keys_inv: The inputs to move back, by the keys that the env reads.
        out_keys_inv: The keys that the policy writes those inputs to. The default is ``in_keys_inv``.

    Example:
        >>> from torchrl_devicekit import GymnasiumEnv
        >>> GymnasiumEnv("Pendulum-v1").append_transform(DeviceCast("cpu")).reset().device
        device(type='cpu')
    """

    def __init__(
        self,
        device: DeviceLike,
        orig_device: DeviceLike | None = None,
        *,
        in_keys: Sequence[Key] | None = None,
        out_keys: Sequence[Key] | None = None,
        in_keys_inv: Sequence[Key] | None = None,
        out_keys_inv: Sequence[Key] | None = None,
    ) -> None:
        super().__init__(
            resolve_device(device),
            orig_device,
            in_keys=in_keys,
            out_keys=out_keys,
            in_keys_inv=in_keys_inv,
            out_keys_inv=out_keys_inv,
        )
        #: Whether it moves the whole env, as opposed to some keys.
        self.whole = chain.is_env_cast(self)
        #: Whether float64 state after it becomes float32 even on a device that could hold it. Pickles have this name.
        self.narrows_state = False
        self.empty_cache()

    def empty_cache(self) -> None:
        """Forget what it knew of its env; TorchRL calls this whenever the env's transforms change."""
        super().empty_cache()
        #: A new object after each such change, by which others tell that their own caches are out of date.
        self.epoch = object()
        self.upload_cache = UploadCache()
        #: The device's input of the running step or reset, for the transforms after the cast.
        self._input: TensorDictBase | None = None

    def clone(self) -> DeviceCast:
        """A copy that belongs to no env."""
        clone = super().clone()
        clone.empty_cache()
        return clone

    def set_container(self, container: Transform | EnvBase) -> None:
        """Join a Compose or an env. TorchRL has just put all its transforms on the base env's device."""
        super().set_container(container)
        self.empty_cache()
        root = chain.find_root(self)
        if isinstance(root, stock.Compose) and type(root.transforms) is nn.ModuleList:
            root.transforms = _Chain(root.transforms)
        self.place_state()

    def place_state(self) -> None:
        """Put the state of the transforms before this one on the env's device, and of those after it on its own."""
        env, before, after = chain.find_neighbors(self)
        if env is None or not self.whole:
            return
        to_float32 = self.narrows_state or torch.float64 not in supported_dtypes(self.device)
        for transform in takewhile(_keeps_device, after):
            chain.move_state(transform, self.device, to_float32)
        if all(map(_keeps_device, before)):
            for transform in before:
                chain.move_state(transform, env.base_env.device or HOST, to_float32=False)

    @dispatch(source="in_keys", dest="out_keys")
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A new tensordict on the device."""
        if self.whole:
            return move_tensordict(tensordict, self.device)
        return _move_keys(tensordict, self.in_keys, self.out_keys, self.device)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if self.whole and self.parent is not None:
            return self.upload_cache.send_tensordict(next_tensordict, self.device)
        return self.forward(next_tensordict)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        sides = self.get_plan()
        host = (self.orig_device or HOST) if sides is None else sides.host
        if not self.whole:
            pairs = zip(self.in_keys_inv, self.out_keys_inv, strict=True)
            sources = [key if key in tensordict.keys(True) else renamed for key, renamed in pairs]
            return _move_keys(tensordict, sources, self.in_keys_inv, host)
        if sides is None:
            return move_tensordict(tensordict, host)
        self._input = tensordict if sides.followed else None
        return self.upload_cache.fetch_tensordict(tensordict, host, sides.read_only)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self._switch_input_to_device(tensordict, with_additions=True)
        return self._call(next_tensordict)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        sides = self.get_plan()
        self._input = None
        if sides is None:
            return tensordict
        if tensordict is not None:
            tensordict = self._inv_call(tensordict)
        return self._add_zero_counts(tensordict, sides) if self.whole and sides.counters else tensordict

    def _add_zero_counts(self, tensordict: TensorDictBase | None, sides: _Sides) -> TensorDictBase | None:
        """Give a reset its zero step counts, which ``StepCounter`` would make on the device and download unawaited.

        A partial reset then reads garbage. A full one frees the copy's destination, which only MPS minds.
        """
        parent = self.parent
        if tensordict is None or not any(key in tensordict.keys(True) for key in parent.reset_keys):
            # A stateless env draws its own state only if it is given nothing.
            if self.device.type != "mps" or parent.base_env.state_keys:
                return tensordict
            tensordict = TensorDict(batch_size=parent.batch_size) if tensordict is None else tensordict
        for key, spec in sides.counters.items():
            if key not in tensordict.keys(True):
                tensordict.set(key, spec.zero())
        return tensordict

    def _reset(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        if tensordict is not None:
            self._switch_input_to_device(tensordict, with_additions=False)
        return self._call(tensordict_reset)

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        """Move the specs of actions and state."""
        moved = self._move_spec(input_spec, "in_keys_inv")
        return super().transform_input_spec(input_spec) if moved is None else moved

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        """Move the specs of observations, rewards and flags."""
        moved = self._move_spec(output_spec, "in_keys")
        return super().transform_output_spec(output_spec) if moved is None else moved

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name not in _UNPICKLED}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in _UNPICKLED})
        self.empty_cache()

    def __repr__(self) -> str:
        names = () if self.whole else ("in_keys", "out_keys", "in_keys_inv", "out_keys_inv")
        keys = "".join(f", {name}={getattr(self, name)}" for name in names)
        return f"DeviceCast(device={self.device}, orig_device={self.orig_device}{keys})"

    def _move_spec(self, spec: Composite, argument: str) -> Composite | None:
        if self.whole:
            return move_spec(spec, self.device)
        groups = [group for group in spec.values() if group is not None]
        keys = getattr(self, argument)
        chain.require_keys(self, argument, keys, [key for group in groups for key in group.keys(True)])
        for key, leaf in flatten_specs(*groups).items():
            if key in keys:
                require_dtype(key, leaf.dtype, self.device)
        return None

    def _make_plan(self, parent: EnvBase) -> _Sides:
        self.place_state()
        _, before, after = chain.find_neighbors(self)
        outputs = flatten_specs(parent.full_observation_spec)
        counters = [t for t in before if isinstance(t, stock.StepCounter)]
        zeros = {key: outputs[key] for counter in counters for key in counter.step_count_keys if key in outputs}
        host = parent.device or self.orig_device or HOST
        return _Sides(host, chain.find_read_only_keys(parent, parent.base_env), bool(after), zeros)

    def _switch_input_to_device(self, tensordict: TensorDictBase, with_additions: bool) -> None:
        """Turn the host's input into the device's, in place: TorchRL gives every transform that one object."""
        sides = self.get_plan()
        if sides is None or not self.whole or not sides.followed:
            return
        outer, self._input = self._input, None
        entries = {} if outer is None else dict(outer.items())
        if with_additions and (added := [name for name in tensordict.keys() if name not in entries]):  # noqa: SIM118
            additions = tensordict.select(*added).named_apply(chain.downcast, nested_keys=True, filter_empty=False)
            entries.update(move_tensordict(additions, self.device).items())
        tensordict.clear()
        tensordict.clear_device_()
        tensordict.update(entries)
        tensordict_compat.declare_device(tensordict, self.device)


class _Chain(TransformList):
    """The list in a Compose that holds a cast.

    A stock env puts an inserted transform on the outer device, whatever its side, and tells no other transform.
    """

    def insert(self, index: int, module: nn.Module) -> None:
        super().insert(index, module)
        for part in self:
            for transform in chain.iter_transforms(part):
                if isinstance(transform, DeviceCast):
                    transform.place_state()


def _keeps_device(transform: Transform) -> bool:
    return not isinstance(transform, stock.DeviceCastTransform)


def _move_keys(
    tensordict: TensorDictBase, in_keys: Sequence[Key], out_keys: Sequence[Key], device: torch.device
) -> TensorDictBase:
    result = tensordict.copy().clear_device_()
    values = {out: tensordict.get(key, None) for key, out in zip(in_keys, out_keys, strict=True)}
    moved = move({key: value for key, value in values.items() if isinstance(value, torch.Tensor)}, device)
    for key, value in values.items():
        if value is not None:
            result.set(key, moved[key] if key in moved else move_tensordict(value, device))
    return result
