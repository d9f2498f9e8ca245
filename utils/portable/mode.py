"""Sends each of torch's operations to its rule, below autograd, so that backward passes and optimizers are covered."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..errors import Refusal
from . import adam, basic, composites, draws, functions, indexing, layers, matmul, sums  # noqa: F401
from .exact import CHOOSING, EXACT
from .rules import RULES, Rule, refuse

_Kernel = Callable[..., Any]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_ARITHMETIC = "profiler", "c10d", "prim"  # the loop's collectives sum integers, or one number and zeros


@contextmanager
def applied() -> Iterator[None]:
    """Inside, this thread's arithmetic is portable, and so is that of its backward passes."""
    with composites.applied(), _Portable():
        yield


def check_subnormals() -> None:
    enough_for_each_thread = 2**15 * torch.get_num_threads()
    smallest = torch.ones(enough_for_each_thread, dtype=torch.int32).view(torch.float32)
    if not (smallest + smallest).view(torch.int32).all():
        raise Refusal(
            "--portable: this process rounds subnormal numbers to zero, which other machines do not. Take out "
            "torch.set_flush_denormal(True), or the import of a library that was compiled with -ffast-math."
        )


class _Portable(TorchDispatchMode):
    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _kernel(op)(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.is_complex():  # their product is several operations in one kernel
            refuse(f"complex numbers, which {op} gives")
        return result


@functools.cache
def _kernel(op: OpOverload) -> _Kernel:
    """What is called in the place of an operation."""
    name = op.overloadpacket.__name__
    if op.namespace in _NO_ARITHMETIC or op.is_view:
        return op
    if _is_composite(op):
        return functools.partial(_decompose, op)
    is_unknown_draw = torch.Tag.nondeterministic_seeded in op.tags and not _rule_for(name)
    if op.namespace != "aten" or is_unknown_draw:
        return lambda *args, **kwargs: refuse(str(op))
    if name.startswith("_foreach_") and not _rule_for(name):
        return _for_each(name.removeprefix("_foreach_"))
    return _single(op, name, outputs=[argument.name for argument in op._schema.arguments if argument.is_out])


def _is_composite(op: OpOverload) -> bool:
    """Whether it is only written in terms of others. op's own method would count what imports have added."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


def _rule_for(name: str) -> Rule | None:
    return RULES.get(name) or RULES.get(name.removesuffix("_"))  # a last underscore means in place


def _single(op: _Kernel, name: str, outputs: list[str]) -> _Kernel:
    """`outputs` names the arguments that take the results, such as out=."""
    if name.removesuffix("_") in EXACT:
        return op
    if name.removesuffix("_") in CHOOSING:
        return functools.partial(_choose, op)
    if rule := _rule_for(name):
        return _from_rule(op, rule, in_place=name.endswith("_"), outputs=outputs)
    return functools.partial(_integers_only, op)


def _decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Autograd takes composite operations apart before the mode sees them, but not in inference mode."""
    with _Portable():
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def _choose(op: _Kernel, *args: Any, **kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    for x in result if isinstance(result, tuple) else [result]:
        if x.is_floating_point():
            x.add_(0.0)  # -0 + 0 is +0, and all else stays as it is
    return result


def _has_floats(values: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(values))


def _integers_only(op: _Kernel, *args: Any, **kwargs: Any) -> Any:
    if _has_floats((args, kwargs)):
        refuse(str(op))
    result = op(*args, **kwargs)
    if _has_floats(result):
        refuse(str(op))
    return result


def _from_rule(op: _Kernel, rule: Rule, in_place: bool, outputs: list[str]) -> _Kernel:
    function = _writing(rule.function, in_place, outputs) if in_place or outputs else rule.function

    def kernel(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0]
        if isinstance(x, Tensor) and x.is_meta:  # it has a shape, and no numbers
            return op(*args, **kwargs)
        if rule.any_type or x.dtype in (torch.float32, torch.float64):
            return function(*args, **kwargs)
        if x.is_floating_point():
            refuse(f"{op} in {x.dtype}")
        # torch's own result of integers is exact if it is an integer too, as a sum is. If not, it tells the type.
        result = op(*args, **kwargs)
        return function(x.to(result.dtype), *args[1:], **kwargs) if _has_floats(result) else result

    return kernel


def _writing(function: _Kernel, in_place: bool, outputs: list[str]) -> _Kernel:
    """The form of a rule that writes into its first argument, or else into those named."""
    if in_place and "out" in signature(function).parameters:
        return lambda x, *args, **kwargs: function(x, *args, **kwargs, out=x)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        targets = args[:1] if in_place else tuple(kwargs.pop(name) for name in outputs)
        results = function(*args, **kwargs)
        if results is None:  # it has changed its arguments itself
            return None
        for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
            if not torch.can_cast(result.dtype, target.dtype):
                raise RuntimeError(f"a result in {result.dtype} cannot be written into a tensor of {target.dtype}")
            (target if in_place else target.resize_(result.shape)).copy_(result)
        return targets if len(targets) > 1 else targets[0]

    return kernel


def _for_each(name: str) -> _Kernel:
    """An operation on lists of tensors, one tensor at a time."""
    # aten has no maximum_ or minimum_. The clamps do the same, and have in-place forms.
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    single = _single(getattr(torch.ops.aten, name), name, outputs=[])

    def kernel(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        # _foreach_addcmul takes its factor as a fourth argument, and addcmul as value=.
        has_value = name.startswith(("addcmul", "addcdiv")) and len(args) == 4
        if has_value and isinstance(args[3], Tensor):  # a factor for each tensor
            args = *args[:3], args[3].tolist()

        # An argument that is no list holds for every tensor.
        count = max(len(argument) for argument in args if isinstance(argument, list))
        columns = [argument if isinstance(argument, list) else [argument] * count for argument in args]
        rows = zip(*columns, strict=True)
        results = [single(*row[:3], value=row[3]) if has_value else single(*row, **kwargs) for row in rows]
        return None if name.endswith("_") else results

    return kernel
