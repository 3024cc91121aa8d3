"""What makes a few formulas into a torch.optim.Optimizer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import ParamsT, StateDict

from pentode.core.errors import ArgumentError, ArgumentTypeError, PentodeError
from pentode.core.facts import require_float
from pentode.core.torch_private import local_shard
from pentode.kernels.call import is_virtual
from pentode.optim import settings as group_settings
from pentode.optim import shards, stored
from pentode.optim.batch import Batch, Operands, Settings
from pentode.optim.exchange import are_zero_everywhere
from pentode.optim.group import GroupPlan
from pentode.optim.stages import Stage
from pentode.optim.stored import Group, State

_MOST_PLANS = 16  # for each group: one for each set of parameters that have gradients


def filled(param: Tensor, value: float = 0.0) -> Tensor:
    return torch.full_like(param, value, dtype=torch.float32, requires_grad=False)


def counter(param: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """On the device, so that it advances inside a CUDA graph."""
    return torch.zeros((), dtype=dtype, device=param.device)


class FusedOptimizer(torch.optim.Optimizer):
    _stages: ClassVar[Sequence[Stage]]
    _takes_sparse: ClassVar[bool] = False
    _pairs: ClassVar[Sequence[str]] = ()  # settings that hold two numbers
    _optional: ClassVar[Sequence[str]] = ()  # and those that may be None
    _lost_axes: ClassVar[Mapping[str, int]] = {}  # state that lacks one of its parameter's axes
    _step_supports_amp_scaling = True  # GradScaler then leaves the unscaling and the skipping to our kernel

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        # Searched, and not a PlanCache: to make a key would take Python for each tensor, while `fits` loops in C.
        self._plans: dict[int, list[GroupPlan]] = {}
        self._kinds = self._kinds_of(defaults)
        super().__init__(params, defaults | stored.label(self._title()))

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._settings(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A closure computes those first, and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            is_probe = not self.state and self._is_probe()
            # All is checked and planned before anything changes.
            known = len(self.state)
            try:
                updates = [update for index in range(len(self.param_groups)) for update in self._prepare(index)]
            except PentodeError:
                while len(self.state) > known:
                    self.state.popitem()
                raise
            for update in [] if is_probe else updates:
                update()
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """PyTorch's own would round the state to each parameter's dtype, so it is given none."""
        # torch.distributed.checkpoint wants an entry for each parameter, but drops the empty ones from a full state.
        restored: dict[Tensor, State] = {param: {} for param, state in self.state.items() if not state}

        def take(_: object, given: StateDict) -> StateDict:
            groups = [self._adopted(group) for group in given["param_groups"]]
            for group in groups:
                stored.check_label(self._title(), group)
                self._settings(group)
            states = {key: self._adopted_state(state) for key, state in given["state"].items()}
            restored.update(stored.restore(self._title(), states, groups, self.param_groups, self._expected_state))
            return {"state": {}, "param_groups": groups}

        def give(_: object) -> None:
            self.state.update(restored)

        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(give, prepend=True):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans, self._kinds = {}, self._kinds_of(self.defaults)

    def _start(self, param: Tensor, group: Group) -> State:
        """The state of a parameter, or of its shard, before its first step."""
        return {}

    def _operands(self, param: Tensor, state: State) -> Operands:
        """What the stages see of the state."""
        return state

    def _options(self, settings: Settings) -> dict[str, bool]:
        """What the stages may branch on, beyond the settings that are bools."""
        return {}

    def _adopted(self, group: Group) -> Group:
        """A stored group, labelled as ours if it is from another library's optimizer with the same state."""
        return group

    def _adopted_state(self, state: dict[str, Any]) -> dict[str, Any]:
        return state

    @classmethod
    def _title(cls) -> str:
        return next(kind.__name__ for kind in cls.__mro__ if kind.__module__.startswith("pentode."))

    def _spread(self, param: Tensor, state: State) -> State:
        return {name: shards.spread_like(param, x, self._lost_axes.get(name)) for name, x in state.items()}

    def _expected_state(self, param: Tensor, group: Group) -> State:
        """The first state, on the meta device."""
        return self._spread(param, self._start(stored.meta_like(local_shard(param)), group))

    def _kinds_of(self, defaults: Group) -> dict[str, object]:
        names = (name for name in defaults if name not in stored.NOT_SETTINGS)
        return {name: tuple if name in self._pairs else None if name in self._optional else float for name in names}

    def _settings(self, group: Group) -> dict[str, Any]:
        settings = group_settings.read(self._title(), group, self._kinds)
        return settings | {"decays": is_set(settings["weight_decay"])} | self._options(settings)

    def _is_probe(self) -> bool:
        """torch.distributed.checkpoint has the state made by a step at lr 0 with zero gradients. It must not count."""
        grads = [param.grad for group in self.param_groups for param in group["params"] if param.grad is not None]
        rates = (self._settings(group)["lr"] for group in self.param_groups)
        is_still = all(isinstance(lr, float) and lr == 0 for lr in rates)
        return is_still and all(grad.layout == torch.strided for grad in grads) and are_zero_everywhere(grads)

    def _prepare(self, index: int) -> list[Callable[[], None]]:
        group = self.param_groups[index]
        settings = self._settings(group)
        for name in ("grad_scale", "found_inf"):  # from GradScaler
            if (value := getattr(self, name, None)) is not None:
                settings[name] = float(value) if not isinstance(value, Tensor) or value.is_cpu else value

        params, plans = group["params"], self._plans.get(index, [])
        grads = list(map(attrgetter("grad"), params))
        plan = next((plan for plan in plans if plan.fits(params, grads, self.state, settings)), None)
        if plan is None:
            if virtual := [x for x in params if x.grad is not None and is_virtual(x.grad) and not x.is_meta]:
                for param in virtual:
                    param.grad = torch.empty_like(param, dtype=param.grad.dtype).copy_(param.grad)
                return self._prepare(index)
            if misplaced := [x for x in params if shards.is_misplaced(x, x.grad)]:
                for param in misplaced:
                    param.grad = shards.placed_like(param, param.grad)
                return self._prepare(index)
            members = {
                place: self._member(params[place], grad, group)
                for place, grad in enumerate(grads)
                if grad is not None and grad.layout == torch.strided
            }
            plan = GroupPlan(self._title(), self._stages, params, members, self.state, settings)
            # Others are for other sets of gradients. Stale ones would keep old state alive.
            others = [other for other in plans if other.is_current(params, self.state) and other.dense != plan.dense]
            self._plans[index] = [plan, *others][:_MOST_PLANS]
        sparse = (place for place in plan.left_out if grads[place] is not None)
        updates = [self._prepare_sparse(params[place], grads[place], group, settings) for place in sparse]
        return [partial(plan.run, grads, settings), *updates]

    def _prepare_sparse(self, param: Tensor, grad: Tensor, group: Group, settings: Settings) -> Callable[[], None]:
        if not (self._takes_sparse and grad.is_sparse):
            raise ArgumentTypeError(f"{self._title()} needs dense gradients: Adagrad, Ftrl and SGD take COO ones")
        whole = {name: tensor for name, tensor in self._member(param, grad, group).items() if name != "grad"}
        grad = grad.coalesce()  # a row that occurs twice has one gradient, their sum
        index = tuple(grad.indices())
        rows = {name: tensor[index] for name, tensor in whole.items()}
        batch = Batch(self._title(), self._stages, [rows | {"grad": grad.values()}], settings)

        def update() -> None:
            batch.run([grad.values()], settings)
            for name, tensor in whole.items():
                tensor[index] = rows[name]

        return update

    def _member(self, param: Tensor, grad: Tensor, group: Group) -> Operands:
        title, var = self._title(), local_shard(param)
        shards.require_steppable(title, param, grad)
        for what, tensor in (("a parameter", var), ("a gradient", local_shard(grad))):
            require_float(f"{title}: {what}", tensor.dtype)
            if type(tensor) not in (Tensor, Parameter) or is_virtual(tensor) or param.layout != torch.strided:
                raise ArgumentTypeError(
                    f"{title}: {what} must be a plain tensor or a DTensor, in memory, not {type(tensor).__name__}"
                )
        if grad.shape != param.shape or grad.device != param.device:
            raise ArgumentError(
                f"{title}: a parameter of shape {list(param.shape)} has a gradient of another, or elsewhere"
            )

        def start(like: Tensor) -> State:
            return self._start(like, group) | ({} if like.dtype == torch.float32 else {"remainder": filled(like)})

        state = self.state[param]
        if strange := [name for name, x in state.items() if not isinstance(x, Tensor) or name in ("var", "grad")]:
            raise ArgumentTypeError(f"{title}: a parameter's state cannot hold {strange[0]!r}: keep it elsewhere")
        is_incomplete = (
            not start(torch.empty([0] * param.dim(), dtype=param.dtype, device="cpu")).keys() <= state.keys()
        )
        if is_incomplete or any(tensor.device != param.device for tensor in state.values()):
            if param.is_cuda and torch.cuda.is_current_stream_capturing():
                raise ArgumentError(f"{title}: take a step before capturing one, or each replay would reset the state")
            kept = {name: tensor.to(param.device) for name, tensor in state.items()}
            state.update((self._spread(param, start(var.detach())) if is_incomplete else {}) | kept)
        operands = self._operands(var, {name: local_shard(tensor) for name, tensor in state.items()})
        return {"var": var, "grad": local_shard(grad), **operands}


def is_set(setting: object) -> bool:
    """Whether it may be other than 0."""
    return isinstance(setting, Tensor) or bool(setting)
