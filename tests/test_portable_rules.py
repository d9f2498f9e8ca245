"""The rules of --portable: right, by float64's results, and made only of what every machine computes alike."""

import functools
import inspect
import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from portable_cases import CALLS, DRAWS, all_results, inputs, with_gradients
from test_portable import EXPECTED
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from utils import arithmetic
from utils.errors import Refusal
from utils.optim.lamb import Lamb
from utils.optim.muon import Muon
from utils.portable import exact, matmul, mode
from utils.portable.rules import RULES
from utils.run.checkpoint import digest

INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """Thousands of small operations would each wait for a thread that another test has put off its core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def portably(function, *args):
    with mode.applied():
        return function(*args)


def bits(x):
    return x.view(torch.int32).tolist()


@pytest.mark.parametrize("outliers", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_float64s(name, outliers):
    """Each number is near its own size plus the usual one, or else as near as float32's own results get."""
    is_matmul = name.endswith(("mm", "mv"))
    tolerance = 4e-3 if is_matmul and outliers else 1e-5  # an outlier coarsens its row, within a bound tested below
    x, y = inputs(outliers)
    found = portably(with_gradients, CALLS[name], x, y)
    plain = with_gradients(CALLS[name], x, y)
    expected = with_gradients(CALLS[name], x.double(), y.double())
    for ours, theirs, right in zip(found, plain, expected, strict=True):
        assert ours.dtype == torch.float32 and ours.shape == right.shape
        size = right.abs() + right.abs().mean()
        allowed = tolerance * size + 4 * (theirs - right).abs().max()
        assert ((ours - right).abs() <= allowed).all()


def spread(low, high):
    """Numbers of every size from 10 ** low to 10 ** high, in float64."""
    return 10 ** torch.linspace(low, high, 5001, dtype=torch.float64)


def signed(low, high):
    return torch.cat([spread(low, high), -spread(low, high)])


FUNCTIONS = {  # the arguments, and the largest relative error in float32
    "exp": (signed(-30, 1.93), 1e-5),
    "expm1": (signed(-30, 0.5), 1e-6),
    "log": (spread(-44, 38), 6e-8),
    "log1p": (spread(-30, 38), 6e-8),
    "sqrt": (spread(-44, 38), 6e-8),
    "rsqrt": (spread(-37, 37), 1.2e-7),
    "sin": (signed(-30, 6), 6e-8),
    "cos": (signed(-30, 6), 6e-8),
    "tanh": (signed(-30, 30), 1e-6),
    "sigmoid": (signed(-30, 1), 2e-6),
    "erf": (signed(-30, 30), 1e-6),
    "erfc": (signed(-30, 0.5), 3e-6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_holds_over_its_whole_range_and_at_its_ends(name):
    function, (x, tolerance) = getattr(torch, name), FUNCTIONS[name]
    ends = torch.tensor([0.0, -0.0, INF, -INF, NAN, -1.0, 1.0, -3e38, 200.0], dtype=torch.float64)
    x = torch.cat([x, ends[ends.abs() != 3e38] if name in ("sin", "cos") else ends])
    expected = function(x.float().double())
    expected = torch.where(expected.abs() > 3.4e38, expected * INF, expected)
    found = portably(function, x.float()).double()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=1e-38, equal_nan=True)
    if not name.startswith("erf"):
        torch.testing.assert_close(portably(function, x), function(x), rtol=1e-14, atol=0, equal_nan=True)


def test_roots_are_correctly_rounded():
    x = torch.arange(1 << 23, 3 << 23, 17, dtype=torch.int32).add(126 << 23).view(torch.float32)  # from 1 to 4
    assert portably(torch.sqrt, x).numpy().tobytes() == (x.numpy() ** 0.5).tobytes()


def test_powers_have_their_signs_and_special_values():
    bases = torch.tensor([-INF, -2, -1, -0.0, 0, 0.5, 1, 3, INF, NAN])
    base, exponent = torch.cartesian_prod(bases, torch.tensor([-3, 0, 0.5, 1.5, 2, 3, 129, -129, 130, INF, -INF])).T
    expected = (base.double() ** exponent).float()
    assert bits(portably(torch.pow, base, exponent).nan_to_num(7)) == bits(expected.nan_to_num(7))


def test_whole_powers_and_their_logarithms_are_exact():
    n = torch.arange(23, dtype=torch.float64)
    with mode.applied():
        assert (10**n).tolist() == [float(10**i) for i in range(23)]
        assert (10**n).log10().tolist() == (2**n).log2().tolist() == n.tolist()


def test_a_negative_power_reaches_the_subnormal_numbers():
    found = portably(lambda x: x**-2, torch.tensor(1e155, dtype=torch.float64))
    assert found.item() == pytest.approx(1e-310, rel=1e-9, abs=0)


@pytest.mark.parametrize("narrow", [torch.uint8, torch.int8, torch.bfloat16, torch.float32])
def test_a_narrower_operand_is_widened_before_it_is_scaled(narrow):
    x, y = torch.tensor([0.5, 3], dtype=torch.float64), torch.tensor([100, 1], dtype=narrow)

    def results():
        found = [x.addcmul(y, y), torch.rsub(y, x, alpha=3)]
        for factor in (-3, 0.999):
            found += [x.add(y, alpha=factor), x.clone().sub_(y, alpha=factor)]
            found += [x.addcmul(y, x, value=factor), x.addcdiv(y, x, value=factor)]
        return found

    torch.testing.assert_close(portably(results), results(), rtol=1e-14, atol=0)


def test_norms_take_any_memory_layout():
    x = torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    with mode.applied():
        assert torch._foreach_norm([x.to(memory_format=torch.channels_last)])[0] == x.norm()


def test_a_meta_tensor_may_be_drawn_in_any_type():
    assert portably(lambda: torch.randn(2, dtype=torch.bfloat16, device="meta")).is_meta


def test_the_sine_of_too_large_an_angle_is_nan():
    assert portably(torch.sin, torch.tensor([7e8, 9e8, -3e38])).isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("terms", [1, 2, 255, 256, 512, 2048])
def test_a_matmuls_sums_are_exact_at_their_largest(terms):
    """All products are near their greatest and of one sign, so one more bit in each operand would not fit."""
    a, b = 1 - torch.rand(2, 4, terms, generator=torch.Generator().manual_seed(0)) ** 4 / 8
    rows, columns = (matmul.on_grid(x, matmul._shift(x, -1)) for x in (a, b))
    whole = [(x * 2**30).long().tolist() for x in (rows, columns)]
    exactly = [[sum(map(int.__mul__, row, column)) for column in whole[1]] for row in whole[0]]
    assert (rows @ columns.T * 2**60).tolist() == exactly


def test_an_outlier_coarsens_its_own_row_only_and_by_the_manuals_bound():
    a, b = torch.randn(2, 16, 1024, generator=torch.Generator().manual_seed(0))
    b[:, 7] = 0  # the worst case: the outlier adds nothing to the result
    before = portably(torch.mm, a, b.T)
    a[3, 7] = 1e4
    after = portably(torch.mm, a, b.T)
    assert (before != after).any(1).nonzero().tolist() == [[3]]
    right = a.double() @ b.double().T
    errors = (after - right).norm(dim=1) / right.norm(dim=1)
    assert errors[0] < 2e-6 and errors[3] < 4e-3
    bound = 2**-21 * (a.abs().amax(1)[:, None] * b.abs().sum(1) + a.abs().sum(1)[:, None] * b.abs().amax(1))
    assert ((after - right).abs() < bound).all()


@pytest.mark.parametrize("scale", [1e-40, 1e-20, 1e37])
def test_a_matmul_takes_all_sizes(scale):
    x, y = inputs(outliers=False)
    a, b = x * scale, y.T * (1e-5 if scale > 1 else 1e18)
    right = a.double() @ b.double()
    assert (portably(torch.mm, a, b) - right).abs().max() < 1e-6 * right.abs().max()


@pytest.mark.parametrize("value", [INF, -INF, NAN])
@pytest.mark.parametrize("name", ["mm", "sum", "norm", "cumsum", "index_add"])
def test_what_is_not_finite_stays_so_and_in_its_place(name, value):
    call = {
        "mm": lambda x: x @ torch.ones(40, 3),
        "sum": lambda x: x.sum(1),
        "norm": lambda x: x.norm(dim=1),
        "cumsum": lambda x: x.cumsum(1),
        "index_add": lambda x: torch.zeros(40).index_add(0, torch.arange(480) // 12, x.flatten()),
    }[name]
    x, _ = inputs(outliers=False)
    x[2, 5] = value
    torch.testing.assert_close(portably(call, x), call(x), equal_nan=True, atol=1e-4, rtol=0)


def test_layout_and_neighbours_change_no_bit():
    x, y = (z.repeat(30, 8).view(6, 60, 320) for z in inputs(outliers=True))
    with mode.applied():
        product = x @ y.mT
        assert torch.equal(product, (y @ x.mT).mT) and torch.equal(product[5, 7:8], x[5, 7:8] @ y[5].T)
        assert torch.equal(x.sum(2), x.mT.contiguous().sum(1))
        assert torch.equal(torch.stack(torch._foreach_norm([*x, y])), torch.stack([z.norm() for z in (*x, y)]))


def test_no_choice_between_zeros_gives_the_negative_one():
    zeros = torch.tensor([-0.0, 0.0, -0.0] * 11)
    with mode.applied():
        found = [zeros.relu(), zeros.clamp(0, 1), zeros.maximum(-zeros), zeros.amin(0, True), zeros.max()[None]]
        found.append(zeros.abs() @ -torch.ones(33, 2))
    assert set(bits(torch.cat(found))) == {0}


def test_ties_go_to_the_first_and_repeated_places_to_the_last():
    x = torch.arange(3000) % 3 * 1.0
    with mode.applied():
        assert x.topk(3).indices.tolist() == [2, 5, 8] and x.sort().indices[:3].tolist() == [0, 3, 6]
        assert torch.zeros(3).index_put((x.long(),), torch.arange(3000.0)).tolist() == [2997, 2998, 2999]


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_distribution_and_follows_the_seed(name):
    draw, mean, std = DRAWS[name]
    torch.manual_seed(1)
    first, second = portably(draw), portably(draw)
    torch.manual_seed(1)
    assert torch.equal(portably(draw), first) and not torch.equal(first, second)
    assert first.dtype == draw().dtype
    assert abs(first.double().mean() - mean) < 0.03 * std and abs(first.double().std() - std) < 0.04 * std


class Beneath(TorchDispatchMode):
    """Sees what the rules ask of torch, and notes what a machine might compute in its own way."""

    SINGLE = {"add", "sub", "rsub", "mul", "div", "round"}
    ORDER_FREE = {"mm", "bmm", "index_add"}  # in float64, on a grid

    def __init__(self):
        super().__init__()
        self.doubtful = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if mode._is_composite(op):
            with self:
                return op._op_dk(mode._COMPOSITE, *args, **kwargs or {})
        result = op(*args, **kwargs or {})
        if not self.is_safe(op, args, kwargs or {}, result):
            self.doubtful.add(str(op))
        return result

    def is_safe(self, op, args, kwargs, result):
        name = op.overloadpacket.__name__.removesuffix("_")
        floats = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if not floats or op.is_view or name in exact.EXACT | exact.CHOOSING or op.namespace == "profiler":
            return True
        if name == "div" and not isinstance(args[1], torch.Tensor):  # CUDA would multiply by its reciprocal
            return False
        if name in self.SINGLE:
            return "alpha" not in kwargs and len(args) <= 2
        if name in self.ORDER_FREE:
            return all(x.dtype == torch.float64 for x in floats)
        match name:
            case "sqrt":
                return args[0].dtype == torch.float64
            case "sum":
                return args[0].numel() == result.numel()
            case "sort":
                return kwargs.get("stable")
            case "scatter_reduce":
                return args[4] == "amax"
            case "linalg_vector_norm":
                return math.isinf(args[1])
        return name in ("scatter", "index_put", "index_copy") and len(args) <= 4 and args[-1] is not True


def test_every_rule_is_tested_and_uses_only_what_is_exact(monkeypatch):
    used = set()
    for name, rule in RULES.items():

        @functools.wraps(rule.function)
        def noting(*args, name=name, function=rule.function, **kwargs):
            used.add(name)
            return function(*args, **kwargs)

        monkeypatch.setitem(RULES, name, rule._replace(function=noting))
    monkeypatch.setattr(mode, "_kernel", mode._kernel.__wrapped__)
    with Beneath() as beneath:
        results = portably(all_results)
    assert digest(results)[:16] == EXPECTED["rules"]
    assert beneath.doubtful == set()
    assert RULES.keys() - used <= {"_index_put_impl"}  # index_put's rule, under the name that some versions use

    with Beneath() as control:
        inputs(False)[0].lerp(inputs(True)[0], 0.3).sum()
    assert control.doubtful == {"aten.lerp.Scalar", "aten.sum.default"}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_has_torchs_defaults(name):
    """An argument that equals its default is left out before the rule is called."""
    overloads, signature = getattr(torch.ops.aten, name), inspect.signature(RULES[name].function)
    checked = 0
    for op in (getattr(overloads, overload) for overload in overloads.overloads()):
        arguments = op._schema.arguments
        is_kernel = torch._C._dispatch_has_kernel(op.name()) and not mode._is_composite(op)
        if not is_kernel or any(argument.is_out or argument.name == "out_dtype" for argument in arguments):
            continue
        by_place, by_name = [a for a in arguments if not a.kwarg_only], {a.name: a for a in arguments if a.kwarg_only}
        for own_name, argument in signature.bind(*by_place, **by_name).arguments.items():
            if isinstance(argument, torch.Argument) and argument.has_default_value() and own_name != "dtype":
                assert signature.parameters[own_name].default == argument.default_value, (op, own_name)
        checked += 1
    assert checked


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: x.atan(), "aten.atan"),
        (lambda x: x.long().atan(), "aten.atan"),
        (lambda x: torch._foreach_atan([x]), "aten.atan"),
        (lambda x: F.conv1d(x, x[None]), "aten.convolution"),
        (lambda x: x.long().random_(), "aten.random_"),
        (lambda x: x.bfloat16().exp(), "aten.exp.default in torch.bfloat16"),
        (lambda x: x.double() @ x.double(), "a matmul in torch.float64"),
        (lambda x: torch.rand(2, dtype=torch.bfloat16), "random numbers in torch.bfloat16"),
        (lambda x: torch.nn.RNN(2, 2)(x), "nn.RNN"),
        (lambda x: torch.view_as_complex(x), "complex numbers"),
        (lambda x: torch.nn.LSTM(2, 2, bidirectional=True)(x), "an LSTM that is bidirectional"),
    ],
)
def test_what_has_no_rule_is_refused_by_name_and_place(call, named):
    with pytest.raises(Refusal, match=rf"no rule for {named}.*test_portable_rules.py, line \d+\).*without --portable"):
        portably(call, torch.ones(2, 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum(2),
        lambda x: x.mean((0, -2)),
        lambda x: F.layer_norm(x, [4]),
        lambda x: F.layer_norm(x, [3], torch.ones(1)),
        lambda x: F.rms_norm(x, [4]),
        lambda x: x[0].pow_(x),
        lambda x: x.index_add(0, torch.tensor([0, 1]), x[:1]),
        lambda x: F.nll_loss(x, torch.tensor([0.5, 1])),
        lambda x: x @ x,
        lambda x: torch.bmm(x.expand(2, 2, 3), x.T[None]),
        lambda x: x.scatter(1, torch.tensor([[0, 1]]), x[:1, :1]),
        lambda x: x.long().pow_(0.5),
        lambda x: torch.exp(x, out=x.long()),
        lambda x: x.bernoulli_(1.5),
        lambda x: (-x).bernoulli(),
    ],
)
def test_a_mistake_is_an_error_as_in_torch(call):
    for attempt in (call, functools.partial(portably, call)):
        with pytest.raises((RuntimeError, IndexError)):
            attempt(torch.ones(2, 3))


def test_what_passes_unchanged_gives_special_values_one_result_in_vectors_and_in_their_tails():
    functions = [torch.neg, torch.abs, torch.sign, torch.sgn, torch.floor, torch.ceil, torch.trunc, torch.nan_to_num]
    functions += [torch.relu, F.relu6, lambda x: F.threshold(x, 0, 1), lambda x: x.clamp(0, 1), lambda x: x.maximum(-x)]
    for function, value in itertools.product(functions, [NAN, INF, -INF, 0.0, -0.0, 1e-40]):
        x = torch.full([67], value)
        with mode.applied():
            y = function(x.requires_grad_())
            y.backward(torch.ones(67))
        assert [len(set(bits(result.nan_to_num(7)))) for result in (y.detach(), x.grad)] == [1, 1]


def test_a_models_own_torch_compile_is_passed_over():
    graphs = []
    compiled = torch.compile(torch.exp, backend=lambda graph, inputs: graphs.append(graph) or graph)
    x, _ = inputs(outliers=False)
    assert torch.equal(portably(compiled, x), portably(torch.exp, x)) and not graphs


def test_inference_mode_is_covered():
    x, y = inputs(outliers=False)
    for name in ("causal attention", "layer_norm", "mm", "lstm"):
        with mode.applied(), torch.inference_mode():
            found = CALLS[name](x, y)
        assert torch.equal(found, portably(CALLS[name], x, y))


def test_torch_is_its_own_again_afterwards():
    x, y = inputs(outliers=False)
    call = CALLS["causal attention"]
    before = call(x, y)
    with arithmetic.restored():
        arithmetic.use(portable=True)
        assert not torch.equal(call(x, y), before)
    assert torch.equal(call(x, y), before) and not arithmetic.is_portable()


def test_pythons_own_functions_are_replaced():
    with arithmetic.restored():
        arithmetic.use(portable=True)
        found = [arithmetic.cos(0.3), arithmetic.cos(math.pi), arithmetic.exp(5.5), arithmetic.power(0.999, 1234)]
        assert arithmetic.power(0.0, 3) == 0 and arithmetic.power(0.9, 10**9) == 0
        assert arithmetic.total([1e16, 1.0, 1.0, -1e16]) == 0  # from the left, where Python 3.12 would give 2
    assert found == pytest.approx([math.cos(0.3), -1, math.exp(5.5), 0.999**1234], rel=1e-15, abs=0)


class Beta(float):
    def __pow__(self, exponent):
        raise AssertionError("** calls the system's math library")


@pytest.mark.parametrize("kind", [functools.partial(Lamb, apex=True), Muon])
def test_bias_corrections_need_no_math_library(kind):
    p = torch.ones(3)
    p.grad = torch.ones(3)
    with arithmetic.restored():
        arithmetic.use(portable=True)
        kind([p], lr=0.25, betas=(Beta(0.9), Beta(0.99))).step()
    assert p.tolist() == pytest.approx([0.75] * 3, rel=1e-5)


def test_torchs_own_transformer_layer_is_covered_in_evaluation_too():
    layer = torch.nn.TransformerEncoderLayer(40, 4, 16, batch_first=True).eval().requires_grad_(False)
    x = torch.stack(inputs(outliers=False))
    torch.testing.assert_close(portably(layer, x), layer(x), atol=1e-5, rtol=0)
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.cudnn.enabled


def test_the_root_of_a_width_is_the_same_float32_by_any_math_library():
    """Models scale by d ** 0.5 or d ** -0.5. No such number is so near a tie that an error of a last bit matters."""
    widths = torch.arange(1, 2**17, dtype=torch.float64)
    for root in (widths**0.5, widths**-0.5):
        slack = 2 * sys.float_info.epsilon
        assert torch.equal((root * (1 - slack)).float(), (root * (1 + slack)).float())
