"""``StockStepper``: an env that :class:`Stepper` does not take, stepped through its own public methods."""

from __future__ import annotations

from torchrl.envs import EnvBase

from torchrl_devicekit import upstream
from torchrl_devicekit.engine.site import WHOLE, Site
from torchrl_devicekit.engine.stepper import Record
from torchrl_devicekit.flat import Flat


class StockStepper:
    """Keeps each tensordict whole, since it may be a lazy stack or change its shape."""

    def __init__(self, env: EnvBase) -> None:
        self.site = self.outlet = Site(env, env.device)
        self.adapted = [env]

    def is_current(self) -> bool:
        """It reads nothing ahead."""
        return True

    def admit(self, row: Flat) -> Flat:
        """As ``Stepper.admit``."""
        row = dict(row)
        self.site.fetch(row)
        return {WHOLE: self.site.nest(row)}

    def restart(self, row: Flat) -> Flat:
        """As ``Stepper.restart``."""
        fresh = self.site.env.reset()
        return {WHOLE: self.admit(row)[WHOLE].copy().update(fresh) if row else fresh}

    def advance(self, row: Flat, record: Record, restart: bool) -> tuple[Flat, bool]:
        """As ``Stepper.advance``."""
        env = self.site.env
        self.site.fetch(row)
        if restart:
            stored, following = env.step_and_maybe_reset(row[WHOLE])
        else:
            stored, following = upstream.advance(env, env.step(row[WHOLE]))
        record({WHOLE: stored}, {})
        return {WHOLE: following}, not restart and bool(env.any_done(following.copy()))
