"""The private names that a recorded update uses still do what it needs."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import nn

from torchrl_devicekit.compat import tracing

aten = torch.ops.aten


class Log(tracing.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.written = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.written[op] = tracing.list_written(op, args, kwargs or {})
        return tracing.get_kernel(op)(*args, **kwargs or {})


def test_a_mode_sees_reads_packing_and_writes():
    x, out, norm = torch.ones(2, 3), torch.ones(2, 3), nn.BatchNorm1d(3)
    with Log() as log:
        torch.add(x, x, out=out).sum().item()
        nn.utils.rnn.pack_padded_sequence(norm(x), [2, 2, 1])
    assert log.written[tracing.read_scalar] == log.written[tracing.pack_sequence] == []
    assert log.written[aten.add.out] == [out]
    assert log.written[aten.native_batch_norm.default] == [norm.running_mean, norm.running_var]
    assert tracing.get_kernel(aten.add.out) is not aten.add.out


def test_hooks_are_where_they_are_looked_for():
    layer, shared = nn.Linear(1, 1), nn.modules.module
    layer.weight.register_hook(print), layer.weight.register_post_accumulate_grad_hook(print)
    layer.register_forward_pre_hook(print), layer.register_forward_hook(print)
    layer.register_full_backward_pre_hook(print), layer.register_full_backward_hook(print)
    hooks = [getattr(layer.weight, name) for name in tracing.TENSOR_HOOKS]
    assert [[*found.values()] for found in (*hooks, *map(vars(layer).get, tracing.CALL_HOOKS))] == [[print]] * 6
    with shared.register_module_forward_pre_hook(print), shared.register_module_forward_hook(print):
        assert [len(found) for found in tracing.list_global_hooks()] == [1, 1, 0, 0]


def test_memory_and_settings_are_read():
    x, y = torch.zeros(2), torch.ones(2)
    tracing.copy_all([x], [y])
    assert x.tolist() == [1, 1] and tracing.shares_memory(x, x[1:]) and not tracing.shares_memory(x, y)
    parameters = TensorDictParams(TensorDict(x=x), no_convert=True)
    assert getattr(parameters, tracing.PARAMETER_TENSORDICT)["x"].tolist() == [1, 1]
    with tracing.skip_autograd():
        assert not nn.Linear(2, 2)(x).requires_grad
    with torch.autocast("cpu"):
        assert tracing.is_autocast_enabled()
    assert not tracing.is_autocast_enabled()
    settings = tracing.read_settings()
    torch.set_default_dtype(torch.float64)
    try:
        assert tracing.read_settings() != settings
    finally:
        torch.set_default_dtype(torch.float32)
