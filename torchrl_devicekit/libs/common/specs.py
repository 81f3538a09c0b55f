"""The TorchRL spec of each codec. Codecs hold none themselves, so that a child process needs no torch."""

from __future__ import annotations

import numpy as np
import torch
from torchrl.data import Binary, Categorical, NonTensor, TensorSpec, Unbounded

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import to_torch_dtype
from torchrl_devicekit.libs.common.codecs import Codec, DiscreteCodec, FlagCodec, GroupCodec, TextCodec
from torchrl_devicekit.specs import retype
from torchrl_devicekit.specs.box import is_box, make_box_spec, read_bounds
from torchrl_devicekit.specs.spaces import make_leaf_spec


def make_spec(codec: Codec) -> TensorSpec:
    """Return a new host spec for one env's values of ``codec``."""
    shape, dtype = torch.Size(codec.shape), to_torch_dtype(codec.dtype)
    if isinstance(codec, GroupCodec):
        first, *others = specs = [make_spec(agent) for agent in codec.agents]
        if is_box(first) and any(spec != first for spec in others):
            low, high = (np.stack(side) for side in zip(*map(read_bounds, specs), strict=True))
            return make_box_spec(low, high, shape, first.dtype)
        return first.expand(shape).clone()
    if codec.space is not None:
        spec = make_leaf_spec(codec.space, not (isinstance(codec, DiscreteCodec) and codec.one_hot), codec.key)
        return spec if dtype is None or spec.dtype == dtype else retype(spec, dtype, codec.key, inward=False)
    if isinstance(codec, TextCodec):
        return NonTensor(shape=(), device=HOST, example_data=codec.example)
    if isinstance(codec, FlagCodec):
        return Categorical(2, shape=shape, device=HOST, dtype=torch.bool)
    return Binary(shape=shape, device=HOST, dtype=dtype) if dtype == torch.bool else Unbounded(shape, HOST, dtype)
