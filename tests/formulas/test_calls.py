"""A kernel as a function of tensors: arguments, refusals, overlap, autograd, torch.compile and the GPU's streams."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.marks import needs_compiler, needs_gpu
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import pentode
from pentode import math as pm
from pentode.backends import cache
from pentode.kernels import call


@pentode.kernel
def gate(x, g, scale=1.0, *, squash=True):
    return scale * (x / (1 + abs(x)) if squash else x) * pm.sigmoid(g)


def plain_gate(x, g, scale=1.0):
    return scale * torch.nn.functional.softsign(x) * g.sigmoid()


@pentode.kernel(inplace=("x", "y"))
def step(x, y, d, rate):
    return x - rate * d, y + d, pm.sum(x * d)


def test_defaults_keywords_options_and_composition(device):
    x, g = torch.randn(2, 4, 5, device=device)
    assert_close(gate(g=g, x=x), plain_gate(x, g))
    assert_close(gate(x, g, 2, squash=False), 2 * x * g.sigmoid())
    nested = pentode.kernel(lambda x, tl: pentode.ops.atan(gate(x, tl, scale=3)))
    assert_close(nested(x, g), plain_gate(x, g, 3).atan())
    assert pickle.loads(pickle.dumps(gate)) is gate


def test_new_values_and_sizes_compile_nothing(device, monkeypatch):
    gate(torch.ones(9, device=device), torch.tensor(1.0, device=device), 2.5)
    gate(torch.ones(10**5, device=device), torch.tensor(1.0, device=device), 2.5)
    monkeypatch.setattr(cache, "_source_digest", lambda: pytest.fail("a kernel was looked for"))
    for size, scale in [(2, 1), (33, 0.5), (10**5 + 1, -1e60)]:
        x, g = torch.randn(size + 1, device=device)[1:], torch.randn((), device=device)
        assert_close(gate(x, g, scale), plain_gate(x, g, torch.tensor(scale).float()))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"d": torch.ones(4)}, ValueError, "does not broadcast"),
        ({"d": torch.ones(2, 3)}, ValueError, "its new value is"),
        ({"d": torch.ones(3).double()}, TypeError, "float64"),
        ({"d": torch.ones(3).to_sparse()}, TypeError, "dense"),
        ({"d": torch.ones(1, 3).to_sparse_csr()}, TypeError, "dense"),
        ({"d": torch.ones(3, device="meta")}, ValueError, "share a device"),
        ({"d": torch.ones(3, requires_grad=True)}, ValueError, "no_grad"),
        ({"d": [1.0]}, TypeError, "not tensors"),
        ({"d": []}, ValueError, "length"),
        ({"d": [torch.ones(3)] * 2}, ValueError, "share memory"),
        ({"rate": 1j}, TypeError, "complex"),
        ({"y": 1.0}, TypeError, "must be a tensor"),
        ({"y": torch.ones(3).int()}, TypeError, "needs a cast"),
        ({"y": torch.ones(1).expand(3)}, ValueError, "share memory"),
    ],
)
def test_a_refused_call_changes_nothing(change, error, words):
    arguments = {"x": torch.ones(3), "y": torch.ones(3), "d": torch.ones(3), "rate": 0.5} | change
    for _ in range(2):
        with pytest.raises(error, match=words) as caught:
            step(**arguments)
    assert isinstance(caught.value, pentode.PentodeError)
    assert arguments["x"].tolist() == [1, 1, 1]


def test_a_scalar_condition_is_a_branch_around_a_costly_side(routed_device):
    @pentode.kernel
    def power(x, w, exponent):
        y = pm.where(exponent == 0.5, pm.sqrt(x), x**exponent) * pm.exp(w)
        return y, pm.sum(y, per=-1)

    x, w = torch.rand(70, 40, device=routed_device), torch.rand(40, device=routed_device)
    assert "if power_condition(" in power.lower(x, w, 0.5).source("cuda")
    for exponent in (0.5, 1.5, torch.tensor(0.5, device=routed_device), torch.tensor(2.0, device=routed_device)):
        assert_close(power(x, w, exponent), (y := x**exponent * w.exp(), y.sum(0)))


def test_a_planned_backward_pass_follows_new_values_and_layouts(device):
    formula = pentode.kernel(lambda x, bias, scale: (x * x * scale + bias, pm.sum(x * scale, per=0), x > 0))
    for scale in range(1, 7):
        x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 4), (4,)))
        grad_outputs = torch.randn(4, 4, device=device), torch.randn(8, device=device)[::2]
        grad_outputs = (grad_outputs[0].T if scale > 2 else grad_outputs[0], grad_outputs[1])[: 1 + (scale < 5)]
        results = formula(x, bias, scale), (x * x * scale + bias, (x * scale).sum(1))
        assert_close(*(torch.autograd.grad(y[: len(grad_outputs)], (x, bias), grad_outputs) for y in results))


def test_an_integer_that_does_not_fit_is_refused():
    add = pentode.kernel(lambda x, n: x + n)
    assert add(torch.ones(1).int(), 2**31 - 2).item() == 2**31 - 1
    with pytest.raises(ValueError, match="32 bits"):
        add(torch.ones(1).int(), 2**31)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match="32 bits"):
        add(torch.ones(1).int(), 2**31)


def test_a_compiled_integer_is_checked_and_does_not_recompile():
    torch.compiler.reset()
    add, x = pentode.kernel(lambda x, n: pm.sum(x + n)), torch.zeros(3, dtype=torch.int32)
    compiled = torch.compile(lambda x, n: add(x, n), backend="aot_eager", dynamic=True)
    assert compiled(x, 5).item() == 15
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(x, 2**30).item() == 3 * 2**30
    with pytest.raises(ValueError, match="32 bits"):
        compiled(x, 2**31)


def test_inputs_may_overlap_what_is_overwritten(device):
    for view in (lambda x: x[:-1], lambda x: x[1:], lambda x: x[1:2], lambda x: x[1:].view(300, 300).T.flatten()):
        whole, y = torch.randn(90001, device=device), torch.zeros(90000, device=device)
        wanted = whole[1:] - 2 * view(whole)
        assert_close(step(whole[1:], y, view(whole), 2)[0], wanted)


def test_two_results_may_interleave_but_not_overlap(device):
    state, d = torch.zeros(50, 2, device=device), torch.ones(50, device=device)
    step(state[:, 0], state[:, 1], d, 3)
    assert state.tolist() == [[-3, 1]] * 50
    with pytest.raises(ValueError, match="x and y are overwritten, but share memory"):
        step(state[:-1, 0], state[1:, 0], d[1:], 3)


def test_lists_of_mixed_dtypes_are_checked_and_read_before_any_is_written():
    add, a, b = pentode.kernel(lambda x, y: x + y, inplace="x"), torch.ones(3), torch.ones(3).half()
    for second in (torch.ones(4), torch.ones(3, requires_grad=True)):
        with pytest.raises(pentode.PentodeError):
            add([a, b], [torch.ones(3), second])
    with pytest.raises(ValueError, match="share memory"):
        add([a, a], [torch.ones(3), b])
    add([a, b], [torch.ones(3), a])
    assert a.tolist() == b.tolist() == [2, 2, 2]


def test_an_input_that_views_a_result_as_another_dtype():
    x = torch.ones(1000)
    wanted = x + x.view(torch.bfloat16)[:1000]
    assert_close(step(x, torch.zeros(1000), x.view(torch.bfloat16)[:1000], -1)[0], wanted)


def test_tensors_with_no_memory(device):
    x = torch.randn(9, device=device, requires_grad=True)
    for _ in range(2):  # the gradient of sgn is such a tensor
        hessians = [
            torch.autograd.functional.hessian(lambda x, f=f: f(x, x).abs().sum(), x) for f in (gate, plain_gate)
        ]
        assert_close(*hessians)
    freed = torch.ones(9, device=device)
    assert_close(torch.func.functionalize(gate)(freed, freed), gate(freed, freed))
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        gate(freed, freed)


LARGE_RESULTS = {
    "formula": lambda: pentode.ops.atan(torch.rand(2**22)),
    "gradient": lambda: torch.autograd.grad(gate(x := torch.rand(2**22, requires_grad=True), x).sum(), x)[0],
    "operator": lambda: pentode.ops.relative_position_bias(torch.rand(32, 4), 1024),
    "packed bytes": lambda: pentode.pack(torch.rand(2048, 1024), "q8_0").to_bytes(),
}


@pytest.mark.parametrize("name", LARGE_RESULTS)
def test_a_large_result_is_an_ordinary_tensor(name):
    y = LARGE_RESULTS[name]()
    before, size = y.flatten().clone(), y.numel()
    assert y.untyped_storage().resizable()  # first, since a failed resize_ would crash the report
    assert torch.equal(y.resize_(size + 2**20)[:size], before)
    assert torch.equal(torch.cat([before, before], out=y.resize_(0))[size:], before)


def test_a_compiled_overwrite_refuses_a_gradient_too():
    def program(w):
        return step(w * 2, torch.ones(3), w, 1.0)[0]

    with pytest.raises(RuntimeError, match="no_grad"):
        torch.compile(program, fullgraph=True, backend="aot_eager")(torch.ones(3, requires_grad=True))


def test_a_negated_view_is_read_as_its_values():
    x = torch.randn(5, dtype=torch.complex64).conj().imag
    assert_close(gate(x, x), plain_gate(x, x))


def test_threads_may_share_a_kernel(device):
    def run(seed):
        x = torch.randn(10**5, generator=torch.Generator().manual_seed(seed)).to(device)
        for _ in range(20):
            assert_close(gate(x, x, seed), plain_gate(x, x, seed), rtol=1e-5, atol=1e-6)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(4)))


def test_the_backward_pass_is_one_kernel_and_saves_only_what_it_reads(monkeypatch):
    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in ((6, 5), (6, 1), (5,)))
    y = pentode.kernel(lambda x, w, bias: pm.tanh(x * w) + bias)(x, w, bias)
    assert len(y.grad_fn.saved_tensors) == 2
    calls, run = [], call.Call.run_apart
    monkeypatch.setattr(call.Call, "run_apart", lambda *arguments: calls.append(1) or run(*arguments))
    got = torch.autograd.grad(y.sum(), (x, w, bias))
    assert_close(got, torch.autograd.grad(((x * w).tanh() + bias).sum(), (x, w, bias)))
    assert len(calls) == 1


def test_gradients_of_lists_and_of_results_that_are_not_used(device):
    xs = [torch.randn(size, device=device, requires_grad=wanted) for size, wanted in ((3, True), (4, False), (5, True))]
    shared = torch.tensor(0.7, device=device, requires_grad=True)
    products, sums, _ = pentode.kernel(lambda x, s: (x * s, pm.mean(x * x * s), x > 0))(xs, shared)
    got = torch.autograd.grad(products[0].sum() + sums[1] + sums[2], (xs[0], xs[2], shared))
    loss = (xs[0] * shared).sum() + sum((x * x * shared).mean() for x in xs[1:])
    assert_close(got, torch.autograd.grad(loss, (xs[0], xs[2], shared)))


def test_chosen_gradients():
    def gradient(function, values):
        x = torch.tensor(values, requires_grad=True)
        return torch.autograd.grad(pentode.kernel(function)(x).sum(), x)[0].tolist()

    assert gradient(lambda x: pm.where(x > 0, pm.sqrt(x), 0), [-1.0, 0.0, 4.0]) == [0, 0, 0.25]
    assert gradient(lambda x: pm.with_gradient(pm.round(x), x) ** 2, [0.4, 2.6]) == [0, 6]
    assert gradient(lambda x: pm.detach(x) * x + pm.floor(x) + pm.cast(x, torch.int8), [2.5]) == [2.5]
    assert gradient(lambda x: pm.atan2(x, 0 * x), [0.0]) == [0]
    assert gradient(lambda x: pm.clamp(x, 0, 1), [-1.0, 0.0, 1.0, 2.0]) == [0, 1, 1, 0]


def test_autograd_sees_an_overwrite():
    x, w = torch.ones(3), torch.ones(3, requires_grad=True)
    y = gate(x, w)
    step(x, torch.ones(3), torch.ones(3), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_meta_tensors_and_the_flop_counter():
    x = torch.ones(4, 5)
    assert gate(x.to("meta"), x[0].to("meta")).shape == (4, 5)
    with FlopCounterMode(display=False) as counter:
        assert_close(gate(x, x), plain_gate(x, x))
    assert counter.get_total_flops() == gate.lower(x, x).cost.operations == 6 * 20


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_torch_compile(device, backend):
    def program(x, g, state, scale):
        y = gate(x.T * 2, g, scale).T
        with torch.no_grad():
            _, _, dots = step([state[0], state[1]], [state[2], state[3]], [y, y + 1], scale)
        return y.cos().sum() + dots[1]

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend=backend, dynamic=True)
    for index, (rows, scale) in enumerate([(4, 0.5), (9, 0.25), (11, 1.5)]):
        answers = []
        for function in (compiled, program):
            torch.manual_seed(rows)
            x, g = (torch.randn(shape, device=device, requires_grad=True) for shape in ((rows, 7), (7, 1)))
            state = [torch.randn(rows, 7, device=device) for _ in range(4)]
            with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
                loss = function(x, g, state, scale)
            answers.append([loss, *torch.autograd.grad(loss, (x, g)), *state])
        assert_close(*answers, rtol=1e-4, atol=1e-5)


@needs_gpu
def test_no_call_waits_for_the_gpu():
    xs, scale = [torch.ones(5, device="cuda") for _ in range(2000)], torch.tensor(2.0, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for is_warm in (False, True):
            torch.cuda.synchronize()
            torch.cuda._sleep(4 * 10**9 * is_warm)
            asleep = torch.cuda.current_stream().record_event()
            results = gate(xs, xs, scale), gate(xs[0], xs[0], torch.tensor(time.time() % 1))
        assert not asleep.query()
        assert_close(results[0][-1], plain_gate(xs[0], xs[0], 2))
