"""One step of learning, recorded once and then replayed without the loss's Python."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import Tensor, nn
from torchrl.envs.utils import exploration_type
from torchrl.modules import recurrent_mode

from torchrl_devicekit.compat import tracing
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.training.recording.layout import NotRecordableError, split
from torchrl_devicekit.training.recording.record import Call, Record
from torchrl_devicekit.training.recording.watch import LossWatch

MAX_RECORDS = 8
#: A record pays for itself in ``PAYBACK`` replays. After ``MAX_WASTE`` that did not, ``PAUSE`` calls run plainly.
PAYBACK, MAX_WASTE, PAUSE = 32, 8, 1000
#: Looking for changes slows a small loss by several percent. So after this many plain calls, only one in as many looks.
GLANCE = 10


class Update:
    """One step of learning. ``update(minibatch)`` does what these four lines do, and returns the results, detached::

        results = loss(minibatch)
        sum(results[key] for key in terms).backward(inputs=parameters)  # those of the optimizer
        clip_grad_norm_(parameters, max_grad_norm)
        optimizer.step(); optimizer.zero_grad()

    The first three are recorded and then replayed, on CUDA as one graph. What you change in the loss or the optimizer
    counts at the next call, and what cannot be recorded runs plainly.

    Args:
        loss: A module that takes a minibatch and returns a TensorDict, as TorchRL's losses do.
        optimizer: Any optimizer. Only its parameters get gradients.
        terms: The keys of the results to add up. The default is those that begin with ``"loss"``.
        max_grad_norm: The norm to clip the gradients to. The results then have their norm before, as ``"grad_norm"``.
        record: ``"auto"`` records a loss that holds no class, function or hook of your own. ``True`` records yours
            too, and says that it reads no changing Python value from outside its module. ``False`` never records.

    Attributes:
        mode: ``"plain"``, ``"traced"`` or ``"cuda-graph"``: how minibatches like the last one are run.
        reason: Why that is so.

    Example:
        >>> from tensordict.nn import TensorDictModule, TensorDictSequential
        >>> loss = TensorDictSequential(
        ...     TensorDictModule(nn.Linear(3, 1), ["x"], ["guess"]),
        ...     TensorDictModule(nn.MSELoss(), ["guess", "y"], ["loss"]),
        ... )
        >>> update = Update(loss, torch.optim.Adam(loss.parameters()))
        >>> update(TensorDict(x=torch.ones(8, 3), y=torch.ones(8, 1)))["loss"].shape, update.mode
        (torch.Size([]), 'traced')
    """

    def __init__(
        self,
        loss: nn.Module,
        optimizer: torch.optim.Optimizer,
        terms: Sequence[NestedKey] | None = None,
        max_grad_norm: float | None = None,
        record: bool | Literal["auto"] = "auto",
    ) -> None:
        is_norm = isinstance(max_grad_norm, Real) and max_grad_norm > 0
        for name, value, is_valid, expected in (
            ("loss", loss, callable(loss), "a module that takes a minibatch"),
            ("optimizer", optimizer, hasattr(optimizer, "param_groups"), "a torch optimizer"),
            ("terms", terms, terms is None or (isinstance(terms, (list, tuple)) and terms), "a list of keys, or None"),
            ("max_grad_norm", max_grad_norm, max_grad_norm is None or is_norm, "a positive number, or None"),
            ("record", record, isinstance(record, bool) or record == "auto", "'auto', True or False"),
        ):
            if not is_valid:
                raise DeviceKitError(f"{name} is {value!r:.60}, expected {expected}.")
        self.loss, self.optimizer, self.terms, self.max_grad_norm = loss, optimizer, terms, max_grad_norm
        self.record, self.mode, self.reason = record, "plain", "there has been no call yet"
        #: For each kind of call, its first call, then its record, or the reason why it has none.
        self._records: dict[Hashable, Call | Record | str] = {}
        self._watch: LossWatch | None = None
        #: Records that did not pay, refusals in a row, and the calls that are to run plainly without a look.
        self._waste, self._refusals, self._pause = 0.0, 0, 0

    def __call__(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Take one step on ``minibatch``, which gets what the loss writes to it, such as ``"td_error"``."""
        results = None
        if self._pause:
            self._pause -= 1
        else:
            try:
                results, self._refusals = self._replay_or_record(minibatch), 0
            except NotRecordableError as error:
                self.mode, self.reason, self._refusals = "plain", str(error), self._refusals + 1
                if self._refusals > GLANCE:
                    self._pause = max(self._pause, GLANCE)
        if results is None:
            results = self._compute(minibatch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return results

    def __getstate__(self) -> dict[str, Any]:
        """A copy records anew, since a record holds the memory of this update's weights."""
        return vars(self) | {"_records": {}, "_watch": None}

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _compute(self, minibatch: TensorDictBase) -> TensorDictBase:
        """The first three lines."""
        results, parameters = self.loss(minibatch), self._list_parameters()
        if not isinstance(results, Mapping) and not is_tensor_collection(results):
            raise DeviceKitError(f"The loss returned a {type(results).__name__}, expected a TensorDict of its terms.")
        terms = self.terms or [key for key, _ in results.items() if key.startswith("loss")]
        values = [results.get(key, None) for key in terms]
        if not values or any(value is None for value in values):
            wanted = terms or "a key that begins with 'loss'"
            raise DeviceKitError(f"The loss returned {sorted(results.keys())}, expected {wanted}. Correct `terms`.")
        total: Any = sum(values)
        total.backward(inputs=[parameter for parameter in parameters if parameter.requires_grad])
        results = (TensorDict(results) if isinstance(results, dict) else results).detach()
        if self.max_grad_norm is not None:
            results.set("grad_norm", nn.utils.clip_grad_norm_(parameters, self.max_grad_norm))
        return results

    def _replay_or_record(self, minibatch: TensorDictBase) -> TensorDictBase:
        """The first three lines, by way of a record. ``NotRecordableError`` is raised before anything has run."""
        if self.record is False:
            raise NotRecordableError("record is False")
        parameters = self._list_parameters()
        roots: list[object] = [self.loss, self.record, *parameters]
        inputs: list[Tensor] = []
        watch = self._watch_loss(roots)
        key = split(minibatch, inputs, "the minibatch"), self._describe_call(inputs, parameters, watch)
        record = self._records.get(key)
        if isinstance(record, str):
            raise NotRecordableError(record)
        if isinstance(record, Record) and (results := record.replay(minibatch, inputs)) is not None:
            self._waste, self.mode, self.reason = max(self._waste - 1 / PAYBACK, 0), record.mode, record.reason
            return results
        call = Call(self._compute, minibatch, inputs, parameters)
        if watch.has_changed(roots):  # A loss's first call fills caches, and so is not like the next.
            self._watch, record = None, None
        elif record is None and len(self._records) == MAX_RECORDS:  # Records are the last to make room.
            del self._records[min(self._records, key=lambda old: isinstance(self._records[old], Record))]
            self._waste += 1
        self._records[key] = kept = call.recorder.refusal or self._make_record(record, call)
        self.mode, self.reason = ("plain", kept) if isinstance(kept, str) else (kept.mode, kept.reason)
        return call.results

    def _watch_loss(self, roots: list[object]) -> LossWatch:
        """Drop the records if the loss has changed, and raise if it is not to be recorded."""
        if self._watch is None or self._watch.has_changed(roots):
            self._watch, self._records, self._waste = LossWatch(roots, self.record is True), {}, self._waste + 1
        if self._waste > MAX_WASTE:
            self._waste, self._pause = MAX_WASTE - 3, PAUSE
        if self._watch.refusal or self._pause:
            raise NotRecordableError(self._watch.refusal or "the loss, a value it reads or the shapes keep changing")
        return self._watch

    def _describe_call(self, inputs: list[Tensor], parameters: list[Tensor], watch: LossWatch) -> Hashable:
        """Return what a record depends on besides the loss and the minibatch's layout."""
        ids = list(map(id, inputs))
        if not torch.is_grad_enabled() or torch.is_anomaly_enabled() or tracing.is_autocast_enabled():
            raise NotRecordableError("autocast, no_grad or anomaly detection is on")
        if any(tensor.requires_grad for tensor in inputs) or not watch.seen.keys().isdisjoint(ids):
            raise NotRecordableError("an entry of the minibatch requires a gradient, or is one of the loss's tensors")
        if any(parameter.grad is not None for parameter in parameters):
            raise NotRecordableError("the parameters had gradients before the call")
        modes = exploration_type(), recurrent_mode(), str(skip_existing()), composite_lp_aggregate(nowarn=True)
        return *map(ids.index, ids), *modes, *tracing.read_settings(), str(self.terms), self.max_grad_norm

    def _make_record(self, first: Call | Record | None, call: Call) -> Call | Record | str:
        """Return the record of two like calls, or why there is none. A call unlike the first takes its place."""
        if not isinstance(first, Call) or [*first.recorder.reads.values()] != [*call.recorder.reads.values()]:
            self._waste += first is not None  # Python has read another value, and may have taken another branch.
            return call
        try:
            return Record(first, call)
        except Exception as error:
            warnings.warn(f"The update runs plainly, because the record was given up: {error}", stacklevel=4)
            return f"the record was given up: {error}"
