"""Records which transform wrote which key. It watches them run, since a transform need not declare its keys."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchrl.envs import StepCounter, Transform, VecNormV2

from torchrl_devicekit.check.observe.structure import find_tensors
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.transforms import NormalizeObservation

#: The hooks through which an env calls a transform. The last argument of each is the tensordict that it changes.
_TRANSFORM_HOOKS = ("_step", "_reset", "_inv_call")


@dataclass
class Write:
    """A transform turned ``before`` into ``after``. They are one tensor if it wrote in place."""

    transform: Transform
    before: torch.Tensor | None
    after: torch.Tensor | None


class WriteLog:
    """The writes of the latest step, by hook and key."""

    def __init__(self) -> None:
        self.latest: defaultdict[tuple[str, Key], list[Write]] = defaultdict(list)
        self._ever: set[tuple[int, Key]] = set()

    @contextlib.contextmanager
    def follow(self, transforms: Iterable[Transform]) -> Iterator[None]:
        """Record the writes of ``transforms`` inside the block."""
        with contextlib.ExitStack() as stack:
            for transform in {id(transform): transform for transform in transforms}.values():
                for hook in _TRANSFORM_HOOKS:
                    stack.enter_context(intercept(transform, hook, functools.partial(self._listen, transform, hook)))
            yield

    def touches(self, transform: Transform, key: Key) -> bool:
        """Whether ``transform`` has written ``key``, or says that it does."""
        declared = [*(transform.out_keys or ()), *(transform.in_keys_inv or ())]
        if isinstance(transform, StepCounter):
            declared += ["done", "truncated"]
        elif isinstance(transform, NormalizeObservation):
            declared += transform.targets.values()  # On make_env's fast path its hooks are never called.
        return (id(transform), key) in self._ever or key in declared

    def blame(self, hook: str, key: Key, is_bad: Callable[[torch.Tensor], bool]) -> Transform | None:
        """Return the transform that made ``key`` bad, or ``None`` if it came from the base env that way."""
        for write in reversed(self.latest.get((hook, key), ())):
            if write.before is None or write.before is write.after or not is_bad(write.before):
                return write.transform
        return None

    def iter_normalized(self) -> Iterator[tuple[tuple[Transform, Key], tuple[Array, Array]]]:
        """Yield the input and the output of each unfrozen ``VecNormV2`` in the latest step."""
        for (hook, key), writes in self.latest.items():
            for write in writes if hook == "_step" and key != "reward" else ():
                learning = isinstance(write.transform, VecNormV2) and not write.transform.frozen
                if learning and write.before is not None and write.after is not None:
                    pair = to_array(write.before).astype(float), to_array(write.after).astype(float)
                    yield (write.transform, key), pair

    def _listen(self, transform: Transform, hook: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = find_tensors(args[-1] if args else None)
        versions = {key: torch_compat.get_version(value) for key, value in before.items()}
        result = original(*args, **kwargs)
        after = find_tensors(result)
        for key in {**before, **after}:
            old, new = before.get(key), after.get(key)
            if old is not new or (new is not None and torch_compat.get_version(new) != versions[key]):
                self.latest[hook, key].append(Write(transform, old, new))
                self._ever.add((id(transform), key))
        return result


@contextlib.contextmanager
def intercept(target: object, name: str, listener: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, have ``target.name(...)`` call ``listener(original, ...)``."""
    attributes = vars(target)
    own = {name: attributes[name]} if name in attributes else {}
    attributes[name] = functools.partial(listener, getattr(target, name))
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)
