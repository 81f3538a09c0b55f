"""The envs inside a TorchRL env: the sub-envs of a stock batch, and the libraries' own envs under them."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

from torchrl_devicekit.compat import gymnasium_compat
from torchrl_devicekit.core.layers import STEP_VERSION, list_layers
from torchrl_devicekit.core.seeds import Seed, list_seeds, mix_seeds, parse_seed
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import OutOfReach, SubEnvs, Task, catch_failure, raise_failures
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.layers import list_gym_layers
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.processes import pickling
from torchrl_devicekit.state.values.generators import seed_global_generators

# A name that ParallelEnv lacks, and so looks up in each worker's env.
_SERVICE = "run_pickled_task"
_SERVED = "sub_envs_take_tasks"
#: With workers, the learner's env keeps the worker pool here, so that ``call`` and ``get_attr`` reach their envs.
WORKER_POOL = "_worker_pool"
#: Marks a closed stock batch under that env. Its sub-envs are left alone, since reaching them would start them again.
SPARE = "_is_spare"
#: Marks a closed base env under that env, which is on the fallback only until its first use opens it again.
FAST_WHEN_OPEN = "_is_fast_when_open"


def find_sub_envs(env: EnvBase) -> Any:
    """Return the object that has ``call`` and ``set_attr`` for the library's envs under ``env``."""
    base = list_layers(env)[-1]
    if WORKER_POOL in vars(env):
        return vars(env)[WORKER_POOL]
    if isinstance(base, HostEnv):
        return base.runner.batch.sub_envs
    return _StockWorkers(base) if isinstance(base, ParallelEnv) and not is_open_batch(base) else _StockSubEnvs(base)


def set_seed(env: EnvBase, seed: Seed, static_seed: bool = False) -> int | None:
    """Call ``env.set_seed``. A stock batch also takes a list here, and its children seed their global generators."""
    base = list_layers(env)[-1]
    parsed = parse_seed(seed, count := base.batch_size.numel())
    if not isinstance(parsed, list) or isinstance(base, HostEnv):
        following = env.set_seed(parsed, static_seed=static_seed)
    elif count == 1:
        following = env.set_seed(parsed[0], static_seed=static_seed)
    elif is_open_batch(base) and base.num_workers == count:
        following = map_sub_envs(base, set_seed, parsed)[-1]
    else:
        raise DeviceKitError(
            f"seed is a list, but a {type(base).__name__} takes one seed for its batch. Pass a number, or pass "
            "make_env a function for one env, with num_envs."
        )
    if _SERVED in vars(base) and not base.is_closed and (seeds := list_seeds(parsed, count)):
        map_sub_envs(base, _seed_globals, [mix_seeds(seeds[index], index) for index in range(base.num_workers)])
    return following


def read_layers(env: EnvBase, read: Task) -> list[Any]:
    """Return ``read(layers)`` for each of the library's envs with its wrappers, or nothing if they are out of reach."""
    reached = find_sub_envs(env)
    return reached.read_layers(read) if isinstance(reached, SubEnvs) else []


def make_step_reader(env: EnvBase) -> Callable[[], object]:
    """Return a function whose result is unequal to an earlier one once ``env`` has been stepped or reset.

    Other code may have its own way to a Gymnasium simulator of this process, so it also reads what shows in that.
    """
    base = list_layers(env)[-1]
    found: Any = base.gym_env if isinstance(base, GymnasiumEnv) else None
    if isinstance(base, GymWrapper):
        found = gymnasium_compat.get_wrapped_env(base)
    if isinstance(found, VectorEnv):
        found = vars(found.unwrapped).get("envs", found.unwrapped)
    simulators = found if isinstance(found, list) else [] if found is None else [found]
    readers = [gymnasium_compat.make_progress_reader(list_gym_layers(simulator)) for simulator in simulators]
    if isinstance(base, SerialEnv):
        readers += map_sub_envs(base, make_step_reader)
    return lambda: [vars(base).get(STEP_VERSION), *(read() for read in readers)]


def is_open_batch(env: EnvBase) -> bool:
    """Return whether ``env`` is a stock batch whose sub-envs :func:`map_sub_envs` reaches."""
    return (isinstance(env, SerialEnv) or _SERVED in vars(env)) and SPARE not in vars(env)


def map_sub_envs(env: EnvBase, task: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
    """Like ``map(task, sub_envs, *columns)``, for the stock batch under ``env``. Without one, the result is empty.

    The task runs in the process that has the sub-env. Its exception is raised here, and leaves that process running.
    """
    batch = list_layers(env)[-1]
    if not is_open_batch(batch):
        return []
    if isinstance(batch, SerialEnv):
        return [task(*row) for row in zip(gymnasium_compat.get_sub_envs(batch), *columns, strict=True)]
    if batch.is_closed:
        batch.start()
    # ParallelEnv sends all its workers the same arguments, so each finds its share by its process id.
    serve = getattr(batch, _SERVICE)
    shares = {pid: pickling.dumps((task, row)) for pid, *row in zip(serve(None), *columns, strict=True)}
    return raise_failures([pickle.loads(answer) for answer in serve(shares)])


def take_tasks(sub_env: EnvBase) -> None:
    """Let a worker's env be reached from the ``ParallelEnv`` that :func:`send_tasks` has marked."""
    vars(sub_env)[_SERVICE] = partial(_serve, sub_env)


def send_tasks(batch: ParallelEnv) -> ParallelEnv:
    """Mark a batch whose sub-envs have all been given to :func:`take_tasks`."""
    vars(batch)[_SERVED] = True
    return batch


class _StockSubEnvs(SubEnvs):
    """The envs under a TorchRL env that is no ``HostEnv``."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env

    def count_envs(self) -> int:
        return _count_envs(self.env)

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return _run_tasks(self.env, tasks)


class _StockWorkers:
    """A ``ParallelEnv`` that the user built. TorchRL passes calls on to its workers, but no assignment."""

    def __init__(self, batch: ParallelEnv) -> None:
        self.batch = batch

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if name in dir(self.batch):
            raise self._cannot(f"reach {name!r}, which it has itself,")
        if self.batch.is_closed:
            self.batch.start()
        return tuple(getattr(self.batch, name)(*args, **kwargs))

    def set_attr(self, name: str, values: object) -> None:
        raise self._cannot(f"set {name!r}")

    def _cannot(self, what: str) -> DeviceKitError:
        return DeviceKitError(
            f"A ParallelEnv that is built already cannot {what} in its workers. Give the env a method for it and use "
            "call(), or pass make_env the env function with num_envs and parallel=True."
        )


def _seed_globals(sub_env: EnvBase, seed: int) -> None:
    seed_global_generators(seed)


def _serve(sub_env: EnvBase, shares: dict[int, bytes] | None) -> int | bytes:
    if shares is None:
        return os.getpid()
    task, row = pickle.loads(shares[os.getpid()])
    return pickling.dumps(catch_failure(lambda env: task(env, *row), sub_env))


def _count_envs(env: EnvBase) -> int:
    return sum(map_sub_envs(env, _count_envs)) or len(_list_library_envs(list_layers(env)[-1]))


def _run_tasks(env: EnvBase, tasks: Sequence[Task]) -> list[Any]:
    base = list_layers(env)[-1]
    if not is_open_batch(base):
        return [task(inner) for task, inner in zip(tasks, _list_library_envs(base), strict=True)]
    each = len(tasks) // base.num_workers
    shares = [tasks[start : start + each] for start in range(0, len(tasks), each)]
    return [result for results in map_sub_envs(base, _run_tasks, shares) for result in results]


def _list_library_envs(base: EnvBase) -> list[Any]:
    found: Any = base
    if isinstance(base, HostEnv):
        found = base.gym_env if isinstance(base, GymnasiumEnv) else base.get_library_envs()
    if found is None or isinstance(base, ParallelEnv):
        raise OutOfReach("A batch whose sub-envs have workers of their own cannot reach them. Make it one batch.")
    return found if isinstance(found, list) else [found]
