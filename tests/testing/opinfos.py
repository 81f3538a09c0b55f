"""Hold the simulated device's missing operators against those that PyTorch's own MPS tests expect to fail.

With torch 2.13.0, of 677 operators it refuses 39 rightly and none wrongly. PyTorch expects 20 more to fail.

Too slow for every test run: ``python -m tests.testing.opinfos``. Torch's test helpers need ``expecttest``.
"""

import ast
import itertools
import sys
import unittest
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torchrl_devicekit.testing import simulate
from torchrl_devicekit.testing.device.faults import get_fault

SAMPLES = 12
TABLES = Path(torch.__file__).parent / "testing" / "_internal" / "common_mps.py"


def listed(table):
    """The names in one of PyTorch's tables that fail in float32. They are local to a function, so read its source."""
    for node in ast.walk(ast.parse(TABLES.read_text(encoding="utf-8"))):
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        if getattr(target, "id", None) == table:
            rows = zip(node.value.keys, map(ast.unparse, node.value.values), strict=True)
            return {name.value for name, dtypes in rows if dtypes == "None" or "float32" in dtypes}
    raise LookupError(table)


def expects_a_failure(mark):
    """Whether an OpInfo's own mark says that it fails the comparison of MPS with the CPU."""
    if getattr(mark, "cls_name", None) != "TestConsistency" or unittest.expectedFailure not in mark.decorators:
        return False
    return mark.active_if is True and mark.test_name is None and torch.float32 in (mark.dtypes or [torch.float32])


def run(op, sample, device):
    """Yield the name of each pass before it runs."""

    def moved(value):
        if isinstance(value, torch.Tensor):
            return value.detach().to(device).requires_grad_(value.requires_grad)
        return device if isinstance(value, (str, torch.device)) and str(value) == "cpu" else value

    yield "forward"
    args, kwargs = tree_map(moved, ((sample.input, *sample.args), sample.kwargs))
    results = [leaf for leaf in tree_leaves(op(*args, **kwargs)) if getattr(leaf, "requires_grad", False)]
    yield "backward"
    torch.autograd.backward(results, [torch.ones_like(result) for result in results])


def alarms(op, device):
    """The passes in which a sample of ``op`` is said to need a missing operator, with that message."""
    found = {}
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd), SAMPLES):
        try:
            for stage in run(op, sample, device):  # noqa: B007
                pass
        except Exception as error:
            if (fault := get_fault(error)) and fault.code == "missing-operator":
                found[stage] = fault.found
    return found


def main():
    from torch.testing._internal.common_methods_invocations import op_db  # Not when pytest looks for doctests.

    warnings.simplefilter("ignore")
    ops = {op.name + op.variant_test_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}
    found = {}
    for kind in ("mps", "cuda"):
        with simulate(kind):
            found[kind] = {name: raised for name, op in ops.items() if (raised := alarms(op, kind))}
    forward = listed("UNIMPLEMENTED_XFAILLIST") & set(ops)
    forward |= {name for name, op in ops.items() if any(map(expects_a_failure, op.decorators))}
    expected = {"forward": forward | listed("ON_MPS_XFAILLIST")}
    expected["backward"] = expected["forward"] | listed("XFAILLIST_GRAD")
    false = {name: raised for name, raised in found["mps"].items() if any(name not in expected[s] for s in raised)}
    print(f"{len(ops)} OpInfos of torch {torch.__version__}")
    print(f"right alarms: {len(found['mps']) - len(false)}\nfalse alarms: {false}\nalarms on CUDA: {found['cuda']}")
    print(f"missed: {sorted(forward - set(found['mps']))}")
    return int(bool(false or found["cuda"]))


if __name__ == "__main__":
    sys.exit(main())
