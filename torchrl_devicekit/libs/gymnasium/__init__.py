"""Gymnasium envs as TorchRL envs on the host. Child processes import this folder, so it imports nothing itself."""
