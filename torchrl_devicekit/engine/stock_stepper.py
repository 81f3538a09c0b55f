"""``StockStepper``: an env that :class:`Stepper` does not take, stepped through its own public methods."""

from __future__ import annotations

from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import WHOLE, AroundReset, Placement
from torchrl_devicekit.engine.stepper import Record


class StockStepper:
    """Keeps each tensordict whole, since it may be a lazy stack or change its shape."""

    def __init__(self, env: EnvBase, reports_resets: bool = False) -> None:
        #: Whether to call ``restart`` after an auto-reset. Reading ``done`` syncs the device.
        self._reports_resets = reports_resets
        self.placement = self.outlet = Placement(env, env.device)
        self.fallbacks = [env]

    def is_current(self) -> bool:
        """Return ``True``: it keeps nothing of the env that could go out of date."""
        return True

    def admit(self, data: Flat) -> Flat:
        """As ``Stepper.admit``."""
        data = dict(data)
        self.placement.fetch(data)
        return {WHOLE: self.placement.nest(data)}

    def restart(self, data: Flat) -> Flat:
        """As ``Stepper.restart``."""
        fresh = self.placement.env.reset()
        return {WHOLE: self.admit(data)[WHOLE].copy().update(fresh) if data else fresh}

    def advance(self, data: Flat, record: Record, restart: AroundReset | None) -> tuple[Flat, bool]:
        """As ``Stepper.advance``."""
        env = self.placement.env
        self.placement.fetch(data)
        if restart:
            stored, following = env.step_and_maybe_reset(data[WHOLE])
            if self._reports_resets and any(stored.get(("next", key)).any() for key in env.done_keys):
                restart(dict)
        else:
            stored, following = torchrl_compat.run_step_mdp(env, env.step(data[WHOLE]))
        record({WHOLE: stored}, {})
        return {WHOLE: following}, not restart and bool(env.any_done(following.copy()))
