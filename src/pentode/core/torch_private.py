"""Every name that Pentode takes from PyTorch and that PyTorch does not promise to keep. Check these at each release.

Only a method that a subclass overrides, such as `Module._load_from_state_dict`, is named elsewhere.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._mode_utils import no_dispatch as no_dispatch
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

F = TypeVar("F", bound=Callable[..., Any])

# Libraries and devices

EXTENSION_FILE = torch._C.__file__  # a search from it finds the OpenMP and the MKL that PyTorch is linked with
enable_amx = torch.cpu._init_amx
# A build for CPUs lacks these.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # of a device: 0 for its default one
# Inductor's allocation on the current device, which skips the dispatcher. It takes plain tuples.
empty_strided_cuda: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allows_tf32() -> bool:
    """In matmuls on a GPU, whichever of PyTorch's two settings says so."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


# The dispatcher and tensor subclasses

below_autograd = torch._C._AutoDispatchBelowAutograd
no_autocast = torch._C._DisableAutocast
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass
aten_to_copy = torch.ops.aten._to_copy.default
assert_async = torch._assert_async

_count_modes, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active


def is_intercepting() -> bool:
    """Whether a dispatch mode, the JIT's tracer, torch.func or forward-mode autograd must see every operator."""
    return _count_modes() > 0 or _is_tracing() or _is_transforming() or forward_ad._current_level >= 0


def is_under_transform() -> bool:
    """Of torch.func, but for `functionalize`, which takes operators and no autograd Function."""
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() != torch._C._functorch.TransformType.Functionalize


# Autograd

increment_versions = torch._C._increment_version
is_zero_tensor = Tensor._is_zerotensor  # autograd makes zeros that have no memory


def version_of(tensor: Tensor) -> int:
    return tensor._version


def has_tangent(tensors: Iterable[Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def tangents_enabled() -> AbstractContextManager[None]:
    """Autograd turns them off inside a Function's `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the Python that first looks for torch.func's transforms."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


# torch.compile

assert_in_graph = torch._check


def constant_when_compiled(function: F) -> F:
    """As torch.compiler.assume_constant_result, which would make every user wait for Dynamo to load."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def specialized(number: Any) -> Any:
    """Its value, if it is symbolic. Another value then causes a recompilation."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which is slow to load

    return guard_scalar(number)


def tensor_guards(tensors: Iterable[Tensor]) -> Callable[..., bool]:
    """Dynamo's test of types, dtypes, devices, shapes and strides, in C++. It keeps no tensor alive."""
    tensors = list(tensors)
    if len({*map(id, tensors)}) < len(tensors):  # one test would refuse a tensor that comes twice
        tests = [tensor_guards([x]) for x in tensors]
        return lambda *given: len(given) == len(tests) and all(map(operator.call, tests, given))
    guards: Any = torch._C._dynamo.guards.TensorGuards
    test: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return test


def dynamo_error() -> type[Exception]:
    from torch._dynamo.exc import TorchDynamoException  # which is slow to load

    return TorchDynamoException


# Modules

COMPILED_MODULE = "_orig_mod"  # where torch.compile keeps the module that it wraps
CHECKPOINTED_MODULE = "_checkpoint_wrapped_module"  # and checkpoint_wrapper

save_own_state: Callable[..., None] = Module._save_to_state_dict


def submodules(module: Module) -> Mapping[str, Any]:
    return module._modules


def own_parameters(module: Module) -> Mapping[str, Any]:
    return module._parameters


def has_hooks(module: Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks or _has_any_global_hook())


# torch.distributed

DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's shard on this process, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def local_shards(tensors: Sequence[Any]) -> list[Any]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")
