"""``torch.Generator(device)``: a CPU generator that reports the device, so that one seed gives the CPU's numbers."""

from __future__ import annotations

from typing import Any

import torch

from torchrl_devicekit.testing.device import memory, refusals, state

_Generator: Any = torch._C.Generator


class _ReplacementType(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_ReplacementType):
    """Replaces ``torch.Generator``. For any device but the simulated one, it makes a real generator."""

    _device: torch.device

    def __new__(cls, device: Any = "cpu") -> Any:
        if state.current is None or memory.to_carrier(device) != memory.CARRIER:
            return _Generator(device)
        generator = super().__new__(cls, "cpu")
        generator._device = state.current.device
        refusals.device_generators[generator._cdata] = generator
        return generator

    @property
    def device(self) -> torch.device:
        return self._device

    def clone_state(self) -> Generator:
        return _rebuild(self._device, self.get_state())

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self._device, self.get_state())


def _rebuild(device: torch.device, generator_state: torch.Tensor) -> Generator:
    return Generator(device).set_state(generator_state)
