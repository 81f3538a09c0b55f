"""Living beside stock TorchRL: its wrappers around our env, and the transforms that its envs hand over."""
