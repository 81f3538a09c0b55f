"""``Snapshot``: takes envs and policies back to how they were, after a load that failed or was only a trial."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import StateError
from torchrl_devicekit.state import env_state, wrapper_statistics
from torchrl_devicekit.state.policy_memory import load_policy_memory, save_policy_memory
from torchrl_devicekit.state.values.tensors import copy_state


class Snapshot(ExitStack):
    """The present state of some envs and modules. Any other part, such as a policy that is a function, is skipped.

    Of a module that is its state dict and memory. Of an env it is also the attributes and buffers of its transforms.
    """

    def __init__(self, *parts: object) -> None:
        super().__init__()
        for part in parts:
            if isinstance(part, TransformedEnv):
                self._add_env(part)
            elif isinstance(part, nn.Module) and not isinstance(part, EnvBase):
                self.callback(load_policy_memory, part, save_policy_memory(part))
                self.callback(part.load_state_dict, copy_state(part.state_dict(), HOST, plain=True), strict=False)

    #: Goes back to that state. Only the first call does anything.
    restore = ExitStack.close

    def _add_env(self, env: TransformedEnv) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Querying state_dict on an uninitialized|The statistics of a Gymnasium")
            self.callback(env_state.load, env, env_state.save_entries(env) | wrapper_statistics.save(env), strict=False)
        for buffer in filter(nn.parameter.is_lazy, env.transform.buffers()):
            self.callback(_make_lazy, buffer)
        for module in env.transform.modules():
            for live in (vars(module), torch_compat.get_buffers(module)):
                self.callback(_restore_entries, live, dict(live))


@contextmanager
def restore_on_error(*parts: object) -> Iterator[Snapshot]:
    """If the block fails to load a state into these envs and modules, restore them and raise a ``StateError``."""
    snapshot = Snapshot(*parts)
    try:
        yield snapshot
    except BaseException as error:
        snapshot.restore()
        if isinstance(error, StateError) or not isinstance(error, Exception):
            raise
        kind = "env" if all(isinstance(part, EnvBase) for part in parts) else "collector"
        raise StateError(
            f"The saved state does not fit this {kind}: {error}\n"
            f"Build the {kind} with the arguments of the one that saved it."
        ) from error


def _restore_entries(live: dict[str, Any], entries: dict[str, Any]) -> None:
    for name in live.keys() - entries.keys():
        del live[name]
    live.update(entries)


def _make_lazy(buffer: torch.Tensor) -> None:
    """The reverse of ``materialize()``."""
    buffer.data, buffer.__class__ = torch.empty(0, device=buffer.device), nn.UninitializedBuffer
