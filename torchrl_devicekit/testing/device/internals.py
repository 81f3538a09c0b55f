"""The private names of torch and Python that the simulated device needs, and a check that they exist."""

from __future__ import annotations

import atexit
import functools
import importlib
import threading

import torch

from torchrl_devicekit.errors import DeviceKitError

# A module, then a path of attributes.
REQUIRED = (
    "torch:_C.DisableTorchFunction",
    "torch:_C.DispatchKeySet",
    "torch:_C.Generator._cdata",
    "torch:_C.StorageBase.device",
    "torch:_C.TensorBase.device",
    "torch:_C._DisableTorchDispatch",
    "torch:_C._accelerator_getAccelerator",
    "torch:_C._construct_storage_from_data_pointer",
    "torch:_C._current_autograd_node",
    "torch:_C._dispatch_get_all_op_names",
    "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "torch:_C._get_accelerator",
    "torch:_C._has_storage",
    "torch:_C._set_conj",
    "torch:_C._set_neg",
    "torch:Tensor._make_subclass",
    "torch:Tensor._make_wrapper_subclass",
    "torch:UntypedStorage._cdata",
    "torch:UntypedStorage._new_with_weak_ptr",
    "torch:UntypedStorage._set_from_file",
    "torch:UntypedStorage._write_file",
    "torch:_ops.OpOverload",
    "torch:_utils._rebuild_tensor",
    "torch:backends.cudnn.m",
    "torch:cuda._lazy_init",
    "torch:library.Library._destroy",
    "torch:ops.aten.alias.default._handle.redispatch_boxed",
    "torch:ops.aten.alias.default._op",
    "torch:ops.aten.alias.default._op_dk",
    "torch:ops.aten.alias.default._schema",
    "torch.jit._builtins:_get_builtin_table",
    "torch.multiprocessing.reductions:StorageWeakRef",
    "torch.multiprocessing.reductions:reduce_tensor",
    "torch.nn.parameter:UninitializedTensorMixin._allowed_methods",
    "torch.utils._device:DeviceContext",
    "torch.utils._device:_device_constructors",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map",
    "multiprocessing.reduction:ForkingPickler._extra_reducers",
    "multiprocessing.spawn:get_preparation_data",
    "tensordict._td:TensorDict",
    "atexit:_run_exitfuncs",
    "threading:_shutdown",
)


def exists(name: str) -> bool:
    module, _, path = name.partition(":")
    try:
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def make_unknown_torch_error(reason: str) -> DeviceKitError:
    return DeviceKitError(
        f"The simulated device does not recognise the internals of torch {torch.__version__}: {reason}. "
        "Install a release that it is tested on, such as torch==2.13.0."
    )


def finish_interpreter() -> None:
    """Wait for the threads and call the exit handlers now. Python does so only after the exit code is fixed."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def require_all() -> None:
    if missing := [name.replace(":", ".") for name in REQUIRED if not exists(name)]:
        raise make_unknown_torch_error(f"it needs {', '.join(missing)}")
