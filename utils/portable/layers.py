"""Activation functions, softmax, layer normalisation and the losses, each with its backward pass."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .basic import div, reciprocal
from .functions import erfc, exp, expm1, log, log1p, rsqrt
from .rules import replaces
from .sums import fold, mean, total

_NONE, _MEAN = 0, 1  # a loss's reduction. The third is the sum.
# GELU's approximation is x * sigmoid(_SLOPE * (x + _CUBIC * x³)).
_SLOPE = math.sqrt(8 / math.pi)
_CUBIC = 0.044715


@replaces("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return reciprocal(exp(-x).add_(1))


@replaces("sigmoid_backward")
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@replaces("tanh")
def tanh(x: Tensor) -> Tensor:
    grown = expm1(x.clamp(-20, 20) * 2)
    return grown / (grown + 2)


@replaces("tanh_backward")
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@replaces("silu")
def silu(x: Tensor) -> Tensor:
    return x / exp(-x).add_(1)


@replaces("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return grad * (1 - gate).mul_(x).add_(1).mul_(gate)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    """The normal distribution's share below x."""
    if approximate == "tanh":
        return sigmoid((x * x).mul_(_CUBIC).add_(1).mul_(x).mul_(_SLOPE))
    return erfc(x * -math.sqrt(0.5)).mul_(0.5)


@replaces("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return _gelu_gate(x, approximate).mul_(x)


@replaces("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        gate_slope = (x * x).mul_(3 * _CUBIC).add_(1).mul_(_SLOPE).mul_(gate).mul_(1 - gate)
    else:
        gate_slope = exp((x * x).mul_(-0.5)).mul_(1 / math.sqrt(2 * math.pi))
    return grad * gate_slope.mul_(x).add_(gate)


@replaces("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, div(log1p(exp(x * beta)), beta))


@replaces("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, grad, grad * sigmoid(x * beta))


@replaces("hardtanh_backward")
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """What torch's gives for nan depends on the number's place in a vector."""
    return grad.masked_fill((x <= low) | (x >= high), 0.0)


@replaces("leaky_relu")
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@replaces("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: float, x_is_result: bool) -> Tensor:
    return torch.where(x > 0, grad, grad * slope)


def _less_largest(x: Tensor, dim: int) -> Tensor:
    x = x.contiguous()
    return x - x.amax(dim, keepdim=True).add_(0.0) if x.numel() else x  # the largest may be either zero


@replaces("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    weights = exp(_less_largest(x, dim))
    return weights.div_(fold(weights, dim))


@replaces("_softmax_backward_data")
def softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return (grad - fold(grad * y, dim)).mul_(y).contiguous()


@replaces("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    shifted = _less_largest(x, dim)
    return shifted - log(fold(exp(shifted), dim))


@replaces("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    return (grad - exp(y).mul_(fold(grad, dim))).contiguous()


@replaces("logsumexp")
def logsumexp(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    largest = x.amax(list(dims), keepdim=True).nan_to_num_(posinf=0.0, neginf=0.0)
    sums = total(exp(x - largest), dims, keepdim)
    return log(sums).add_(largest.reshape(sums.shape))


def check_normalised(x: Tensor, shape: Sequence[int], *params: Tensor | None) -> None:
    shapes = [x.shape[-len(shape) :], *(p.shape for p in params if p is not None)]
    if any(list(found) != list(shape) for found in shapes):
        raise RuntimeError(f"a norm over {list(shape)} does not fit its weights or its input of {list(x.shape)}")


@replaces("native_layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    check_normalised(x, shape, weight, bias)
    dims = range(-len(shape), 0)
    x = x.contiguous()
    centre = mean(x, dims, keepdim=True)
    y = x - centre
    inverse_std = rsqrt(mean(y * y, dims, keepdim=True).add_(eps))
    y *= inverse_std
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y, centre, inverse_std


@replaces("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    centre: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needed: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    dims = range(-len(shape), 0)
    grad = grad.contiguous()
    normalised = (x - centre).mul_(inverse_std)
    dx = dweight = dbias = None
    if needed[0]:
        dnormalised = grad if weight is None else grad * weight
        dx = dnormalised - mean(dnormalised, dims, keepdim=True)
        dx -= normalised * mean(dnormalised * normalised, dims, keepdim=True)
        dx *= inverse_std
    if needed[1]:
        dweight = total((grad * normalised).reshape(-1, *shape), [0])
    if needed[2]:
        dbias = total(grad.view(-1, *shape), [0])
    return dx, dweight, dbias


def _targets(log_probs: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor]:
    """The dimension of the classes, the targets as an index into it, and their weights."""
    dim = min(1, log_probs.dim() - 1)
    if target.is_floating_point() or target.numel() * log_probs.size(dim) != log_probs.numel():
        raise RuntimeError(f"for {list(log_probs.shape)}, targets are {list(target.shape)} of {target.dtype}")
    counts = target != ignored
    index = target.long() * counts
    weights = counts.to(log_probs.dtype) if weight is None else weight[index] * counts
    return dim, index.unsqueeze(dim), weights


@replaces("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    log_probs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    dim, index, weights = _targets(log_probs, target, weight, ignored)
    losses = torch.where(target != ignored, -log_probs.gather(dim, index).squeeze(dim) * weights, 0.0)
    total_weight = total(weights)
    if reduction == _NONE:
        return losses, total_weight
    if reduction == _MEAN:
        return total(losses) / total_weight, total_weight
    return total(losses), total_weight


@replaces("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    dim, index, weights = _targets(log_probs, target, weight, ignored)
    if reduction == _MEAN:
        grad = grad / total_weight
    at_targets = torch.where(target != ignored, -grad * weights, 0.0)
    return log_probs.new_zeros(log_probs.shape).scatter_(dim, index, at_targets.unsqueeze(dim))


@replaces("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    squares = (x - target) * (x - target)
    if reduction == _NONE:
        return squares
    return mean(squares) if reduction == _MEAN else total(squares)


@replaces("mse_loss_backward")
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    slope = (x - target).mul_(2)
    return grad * (div(slope, slope.numel()) if reduction == _MEAN else slope)
