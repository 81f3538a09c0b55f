"""TorchRL's own ``DoubleToFloat``, which nearly every ported program has."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torchrl.envs import DoubleToFloat

from torchrl_devicekit.core.dtypes import Key, numpy_dtype
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.placement import Hook, Placement, as_tensor, as_value
from torchrl_devicekit.engine.stages import Stage, transform_fast_path


@transform_fast_path(DoubleToFloat)
def stock_double_to_float(transform: DoubleToFloat, placement: Placement) -> Stage:
    """NumPy rounds as torch does, and between two steps of a simulator it is several times as fast."""

    def cast(sources: Iterable[Key], targets: Iterable[Key], dtype: torch.dtype, tolerant: bool = False) -> Hook | None:
        pairs, array_dtype = list(zip(sources, targets, strict=True)), numpy_dtype(dtype)

        def hook(*flats: Flat) -> None:
            flat = flats[-1]
            for source, target in pairs:
                value = flat.get(source)
                if type(value) is np.ndarray:
                    flat[target] = value.astype(array_dtype)
                elif value is not None:
                    flat[target] = as_value(as_tensor(value).to(dtype))
                elif not tolerant and not transform.missing_tolerance:
                    raise KeyError(f"DoubleToFloat needs {source!r}, but got only {list(flat)}.")

        return hook if pairs else None

    return Stage(
        inverse=cast(transform.out_keys_inv, transform.in_keys_inv, transform.dtype_in),
        step=cast(transform.in_keys, transform.out_keys, transform.dtype_out),
        reset=cast(transform.in_keys, transform.out_keys, transform.dtype_out, tolerant=True),
        reads=transform.out_keys_inv,
    )
