"""What the base env in a pickle of an earlier release loads as. See ``old_names``."""

from __future__ import annotations

from typing import NoReturn

from torchrl.envs import EnvBase

from torchrl_devicekit.errors import DeviceKitError


class OldBaseEnv(EnvBase):
    """Has the specs of the pickled env, which stock transforms read through their cached ``parent``, but cannot run."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise DeviceKitError(
            "This env was pickled by an earlier release of torchrl_devicekit, and only its specs and transforms were "
            "loaded. Build a new env with make_env, and call new_env.load_state_dict(old_env.state_dict())."
        )

    _step = _reset = _set_seed = _refuse
