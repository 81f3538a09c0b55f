import os

# dm_control looks for a display as it is imported, and no test here draws.
os.environ.setdefault("MUJOCO_GL", "disable")
