"""Frame skipping for a TorchRL env."""

from __future__ import annotations

from tensordict import TensorDictBase
from torchrl.envs import FrameSkipTransform


class FrameSkip(FrameSkipTransform):
    """Repeats the action of an unbatched env. The stock class steps past the end and never advances its state."""

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        parent = self.parent
        rewards = {key: next_tensordict.get(key).clone() for key in parent.reward_keys}
        for _ in range(self.frame_skip - 1):
            if any(next_tensordict.get(key).any() for key in parent.done_keys):
                break
            tensordict = parent.step_mdp(tensordict.copy().set("next", next_tensordict))
            next_tensordict = parent.step(tensordict.copy()).get("next")
            rewards = {key: total + next_tensordict.get(key) for key, total in rewards.items()}
        return next_tensordict.update(rewards)
