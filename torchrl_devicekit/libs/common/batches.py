"""From the arguments ``num_envs`` and ``parallel`` to a serial or a parallel batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.arguments import MAX_ENVS, MAX_PROCESSES, require_count, require_flag
from torchrl_devicekit.core.host_only import stays_on_host
from torchrl_devicekit.core.seeds import Seed, list_seeds
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.parallel import ParallelBatch
from torchrl_devicekit.libs.common.protocol import ArrayEnv, EnvBatch
from torchrl_devicekit.libs.common.serial import build_serial_batch

#: A function that builds one env, of any library.
Maker = Callable[[], Any]


def open_batch(
    makers: Sequence[Maker],
    parallel: bool | int,
    adapt: Callable[[Any], ArrayEnv] | None = None,
    seed: Seed = None,
) -> EnvBatch:
    """Build a batch in this process, or in as many children as ``parallel`` asks for.

    Args:
        makers: A function for each env, which builds it.
        parallel: ``make_env``'s argument of that name.
        adapt: Turns what a maker returns into an :class:`ArrayEnv`, unless it is one already.
        seed: ``make_env``'s argument, by which children seed their global generators before they build their envs.
    """
    if adapt is not None:
        makers = [functools.partial(make_adapted, adapt, make) for make in makers]
    if parallel:
        return ParallelBatch(makers, count_processes(len(makers), parallel), list_seeds(seed, len(makers)))
    return build_serial_batch(makers)


def list_makers(source: Any, is_built: bool, num_envs: int | None, parallel: bool | int) -> list[Maker]:
    """Return a function for each env, given a function for all, a list of functions, or one env that ``is_built``."""
    if is_built:
        refuse_more_envs(source, 1, num_envs, parallel)
        return [lambda: source]
    _require_count_for(parallel, num_envs)
    return list(source) if isinstance(source, (list, tuple)) else [source] * (num_envs or 1)


def require_batch(num_envs: int | None, parallel: bool | int) -> None:
    """Raise unless ``num_envs`` and ``parallel`` are valid, and within the limits on envs and processes."""
    if _is_count(parallel):
        require_count("parallel", parallel, least=0)
    else:
        require_flag("parallel", parallel)
    if num_envs is not None:
        one_each = parallel and not (_is_count(parallel) and parallel <= MAX_PROCESSES)
        require_count("num_envs", num_envs, most=MAX_PROCESSES if one_each else MAX_ENVS)


def refuse_more_envs(env: object, size: int, num_envs: int | None, parallel: bool | int) -> None:
    """Raise if the batch needs other envs than the ``size`` that ``env``, which is built already, stands for."""
    _require_count_for(parallel, num_envs)
    if parallel or num_envs not in (None, size):
        raise DeviceKitError(
            f"num_envs={num_envs}{f' with parallel={parallel}' if parallel else ''} needs envs of its own, but got one "
            f"{type(env).__name__} that is built already. Pass a callable that returns a new env, or a Gymnasium id."
        )


def count_processes(num_envs: int, parallel: bool | int) -> int:
    """Return how many processes share the envs: one for each with ``True``, and never more than that."""
    return min(int(parallel), num_envs) if _is_count(parallel) or not parallel else num_envs


def count_functions(functions: Sequence[object], num_envs: int | None) -> int:
    """Return ``num_envs`` for a list with a function for each env. Raise if it is no such list, or the two disagree."""
    if not functions or not all(map(callable, functions)):
        raise DeviceKitError(
            f"Got {functions!r:.60}, expected a function for each env. For an id, write lambda: gymnasium.make(id).",
            code="not-an-env",
        )
    if num_envs not in (None, len(functions)):
        raise DeviceKitError(f"num_envs is {num_envs}, but there are {len(functions)} env functions. Leave it out.")
    return len(functions)


def make_adapted(adapt: Callable[[Any], Any], make: Maker) -> Any:
    """Return ``adapt(make())``. A partial of this can be pickled, and brings no torch to a child process."""
    env = make()
    try:
        return adapt(env)
    except BaseException:
        if stays_on_host() and hasattr(env, "close"):  # Outside a child, the env may be the caller's own.
            env.close()
        raise


def _require_count_for(parallel: bool | int, num_envs: int | None) -> None:
    if parallel and num_envs is None:
        raise DeviceKitError(f"parallel={parallel} needs num_envs: pass the number of envs, as in num_envs=4.")


def _is_count(parallel: object) -> bool:
    return hasattr(parallel, "__index__") and not isinstance(parallel, (bool, np.bool_))
