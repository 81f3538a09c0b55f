"""Frame skipping for a TorchRL env."""

from __future__ import annotations

from tensordict import TensorDictBase
from torchrl.envs import FrameSkipTransform

from torchrl_devicekit.core.keys import Key, KeyPath, as_path


class FrameSkip(FrameSkipTransform):
    """Repeats the action of an unbatched env. The stock class steps past the end and never advances its state.

    An agent that leaves keeps its last frame, and the others go on. The repeats stop when an agent joins, since it
    has no action yet.
    """

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        parent = self.parent
        ends, groups = _split_done_keys(parent.done_keys)
        rewards = {key: next_tensordict.get(key).clone() for key in parent.reward_keys}
        shown = next_tensordict
        for _ in range(self.frame_skip - 1):
            has_ended = any(shown.get(key).any() for key in ends)
            if has_ended or any(_has_new_agent(tensordict, shown, group) for group in groups):
                break
            tensordict = parent.step_mdp(tensordict.copy().set("next", next_tensordict))
            next_tensordict = parent.step(tensordict.copy()).get("next")
            rewards = {key: total + next_tensordict.get(key) for key, total in rewards.items()}
            shown = _keep_last_frames(next_tensordict, shown, groups)
        return shown.update(rewards)


def _split_done_keys(done_keys: list[Key]) -> tuple[list[Key], set[KeyPath]]:
    """The flags at which TorchRL resets, and the groups below them, whose flags are single agents'."""
    nodes = {as_path(key)[:-1] for key in done_keys}
    groups = {node for node in nodes if any(node[:depth] in nodes for depth in range(len(node)))}
    return [key for key in done_keys if as_path(key)[:-1] not in groups], groups


def _has_new_agent(before: TensorDictBase, after: TensorDictBase, group: KeyPath) -> bool:
    was, now = (frame.get((*group, "mask"), None) for frame in (before, after))
    return was is not None and now is not None and bool((now.bool() & ~was.bool()).any())


def _keep_last_frames(new: TensorDictBase, old: TensorDictBase, groups: set[KeyPath]) -> TensorDictBase:
    """``new``, but for the agents who had left by ``old``: a wrapper shows them as padding from then on."""
    for group in groups:
        node = new.get(group)
        left = (old.get((*group, "done")) & node.get("done")).reshape(*node.batch_size, -1).all(-1)
        if left.any():
            new = new.copy().set(group, node.where(~left, old.get(group).select(*node.keys(True, True))))
    return new
