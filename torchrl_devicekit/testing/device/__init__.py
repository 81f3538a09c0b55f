"""The simulated device: an ``"mps"`` or ``"cuda"`` device that computes on the CPU and refuses what hardware refuses.

Start reading at ``lifecycle``, which installs the parts, and at ``memory``, which says what a device tensor is.
A module sets ``__tracebackhide__`` so that pytest ends a traceback at the user's line, as it would on hardware.
"""
