"""Takes a TorchRL env apart for ``make_env``, and keeps that env working.

A transform runs in the first env that ``make_env`` makes from it, so that what the user does to the object takes
effect. Any later env gets a clone. ``stock/lending.py`` lets the stock env go on using the same objects.
"""

from __future__ import annotations

import torch
from torchrl.envs import ConditionalSkip, EnvBase, MultiAction, Transform, TransformedEnv

from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.stock import lending
from torchrl_devicekit.stock.outer import accept_float32
from torchrl_devicekit.transforms.chain import is_env_cast, iter_transforms
from torchrl_devicekit.transforms.frame_skip import FrameSkip


class Handover:
    """Makes one chain of the nested layers of ``env``, since TorchRL's nesting loses state and samplers.

    Call :meth:`take`, build the new env over ``base``, and call :meth:`finish`.
    """

    def __init__(self, env: EnvBase) -> None:
        self._env = env
        #: Each transform with its layer, in the order that data meets them.
        self._chain: list[tuple[Transform, TransformedEnv]] = []
        self._taken_from: list[TransformedEnv] = []
        self._modes: dict[torch.nn.Module, bool] = {}
        for layer in list_layers(env):
            # A subclass has behaviour of its own.
            if not _is_plain(layer) or (layer is not env and self._must_stay_nested(layer)):
                break
            self._chain[:0] = [(transform, layer) for transform in iter_transforms(layer.transform, by_hooks=True)]
        self.base = _take_whole(layer)
        if self.base.device is None:
            self.base = _declare_device(self.base)
            for layer in list_layers(env):
                layer.empty_cache()  # The specs that it has cached have no device either.

    def take(self, device: torch.device) -> tuple[list[Transform], list[Transform]]:
        """Return the transforms before any cast and those after it, which will run on ``device``, free of their env."""
        host_side: list[Transform] = []
        device_side: list[Transform] = []
        side = host_side
        for transform, layer in self._chain:
            if is_env_cast(transform):
                side = device_side
                continue
            record = lending.get_record(layer)
            was_taken = isinstance(layer, DeviceEnv) or record.is_base or transform in record.places
            must_move = side is device_side and device != self._env.device  # Its state cannot be on two devices.
            side.append(transform.clone() if was_taken or must_move else self._take_original(transform, layer))
        return host_side, [accept_float32(transform) for transform in device_side]

    def finish(self, made: DeviceEnv) -> None:
        """Note the env that has the transforms now, and undo the ``eval()`` that TorchRL has called on them."""
        for layer in set(self._taken_from):
            lending.get_record(layer).takers.append(made)
        for module, mode in self._modes.items():
            module.training = mode

    def _must_stay_nested(self, layer: TransformedEnv) -> bool:
        """A FrameSkip repeats the layer within it alone, and a skipped step passes over its own layer alone."""
        is_repeated = bool(self._chain) and isinstance(self._chain[0][0], FrameSkip)
        skips = any(isinstance(part, (ConditionalSkip, MultiAction)) for part in iter_transforms(layer.transform))
        return is_repeated or skips

    def _take_original(self, transform: Transform, layer: TransformedEnv) -> Transform:
        lending.release(transform, layer)
        self._taken_from.append(layer)
        self._modes.update({module: module.training for module in transform.modules()})
        return transform


def _take_whole(env: EnvBase) -> EnvBase:
    """Return ``env`` to be a base env, or from the second time on its like, with clones of its transforms."""
    if not _is_plain(env):
        return env
    record = lending.get_record(env)
    if record.is_base or record.places:
        return type(env)(_take_whole(env.base_env), env.transform.clone(), auto_unwrap=False)
    for layer in filter(_is_plain, list_layers(env)):
        lending.get_record(layer).is_base = True
    return env


def _declare_device(env: EnvBase) -> EnvBase:
    """Have an env without a device declare that of its specs: transforms would take torch's default for it."""
    devices = {spec.device for spec in env.specs.values(True, True) if spec is not None} - {None}
    return env.to(devices.pop()) if len(devices) == 1 else env


def _is_plain(env: EnvBase) -> bool:
    return type(env) in (TransformedEnv, DeviceEnv)
