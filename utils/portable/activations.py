"""Activation functions, each with its backward pass."""

import math

import torch
from torch import Tensor

from .basic import div, reciprocal
from .functions import erfc, exp, expm1, log1p
from .rules import replaces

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
