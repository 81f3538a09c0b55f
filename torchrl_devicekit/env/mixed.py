"""The mixed path: the host side steps leanly, and device-side transforms then run as TorchRL runs them."""

from __future__ import annotations

from collections.abc import Sequence

from tensordict import TensorDict, TensorDictBase
from torchrl.envs import Transform

from torchrl_devicekit.env.lean import LeanPath


class MixedPath:
    """Stands in for ``TransformedEnv._step``. ``front`` covers the env up to its cast."""

    def __init__(self, front: LeanPath, after: Sequence[Transform]) -> None:
        self.front, self._after = front, after

    @staticmethod
    def allows(transform: Transform) -> bool:
        """A transform with an inverse of its own may ask for a partial step, which only the general path takes."""
        return type(transform)._inv_call is Transform._inv_call

    def step(self, tensordict: TensorDict) -> TensorDictBase:
        """The entries of ``"next"``, for an input that ``front`` accepts."""
        given = tensordict.clone(recurse=False)
        for transform in reversed(self._after):
            given = transform._inv_call(given)
        result = self.front.outcome(given)
        for transform in self._after:
            result = transform._step(given, result)
        return result
