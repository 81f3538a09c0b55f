"""Every way of saving and restoring: an env's state, its running episodes, and a collector's."""
