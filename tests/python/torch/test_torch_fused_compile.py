"""Fused functions as PyTorch ops: opcheck, torch.compile, torch.export and CUDA graphs."""

import functools

import numpy as np
import pytest
from torch._dynamo.backends.common import aot_autograd

import torch
import trine
import trine.torch
from test_fuse_harness import fused, run_python, softmax
from test_torch_fused import (
    ORACLE,
    assert_gradients,
    assert_same_gradients,
    exact_copies,
    leaf,
    lsgan,
    rms_norm,
    tanh_l1,
)

pytestmark = pytest.mark.usefixtures("compiling")


@trine.fuse
def norm(x, weight, *, epsilon=1e-5):
    return rms_norm(trine, x, weight, epsilon)


class Compiled:
    """A function under torch.compile, and the calls of trine's ops in each graph that it made."""

    def __init__(self, function, **options):
        self.forward, self.backward = [], []
        backend = aot_autograd(
            fw_compiler=functools.partial(self.record, self.forward),
            bw_compiler=functools.partial(self.record, self.backward),
        )
        self.function = torch.compile(function, backend=backend, fullgraph=True, **options)

    @staticmethod
    def record(graphs, graph, inputs):
        graphs.append(graph.code.count("torch.ops.trine.fused"))
        return torch._functorch.aot_autograd.make_boxed_func(graph)


def test_opcheck(device):
    formula = norm._trace(3, ("epsilon",))[2]
    x, weight = leaf((4, 8), device, "bf16"), leaf((8,), device)
    torch.library.opcheck(torch.ops.trine.fused, (formula, "ttn", [x, weight], [0.5]))
    tensors = [x.detach().T, weight.detach()[:4], torch.tensor(0.5, device=device)]
    torch.library.opcheck(torch.ops.trine.fused, (formula, "ttw", tensors, []))
    out = [torch.empty(8, 4, device=device)]
    torch.library.opcheck(torch.ops.trine.fused_into, (formula, "ttw", tensors, [], out))


def test_named_functions_compile_whole(device):
    def losses(x, target, g):
        return *trine.tanh_l1(x, target), *trine.lsgan(x, target, g), trine.add(x, 2)

    def formula(m, x, target, g):
        return *tanh_l1(m, x, target), *lsgan(m, x, target, g), x + 2

    compiled = Compiled(losses, dynamic=True)
    for rows, columns in [(4, 9), (7, 30)]:
        arguments = leaf((rows, columns), device), leaf((columns,), device), leaf((), device)
        assert_gradients(formula, *arguments, function=compiled.function)
    assert (compiled.forward, compiled.backward) == ([3], [3])


def test_a_function_is_compiled_by_itself_and_nested(device):
    inner = fused(softmax)
    compiled = Compiled(trine.fuse(lambda x, weight: inner(norm(x, weight)).max(0)))
    assert_gradients(
        lambda m, x, weight: softmax(m, rms_norm(m, x, weight)).max(0),
        *(leaf((5, 6), device), leaf((6,), device)),
        function=compiled.function,
    )
    assert (compiled.forward, compiled.backward) == ([1], [1])


def test_another_function_is_not_mistaken_for_the_last():
    compiled, x = Compiled(lambda function, x: function(x)), torch.ones(2)
    assert compiled.function(trine.fuse(lambda x: x * 2), x).tolist() == [2, 2]
    assert compiled.function(trine.fuse(lambda x: x * 3), x).tolist() == [3, 3]


def test_new_numbers_compile_nothing(device):
    compiled = Compiled(lambda x, w, e, n: norm(x, w, epsilon=e) + trine.add(x, n), dynamic=True)
    x, weight = leaf((3, 8), device), leaf((8,), device)
    for numbers in [(0.5, 2), (0.25, 5), (3.0, 7)]:
        assert_gradients(
            lambda m, x, w, e, n: rms_norm(m, x, w, e) + (x + n),
            *(x, weight, *numbers),
            function=compiled.function,
        )
    assert (compiled.forward, compiled.backward) == ([2], [2])


def test_a_changing_number_promotes_nothing(device):
    compiled = Compiled(lambda x, number: trine.add(x, number))
    x = leaf((8,), device, "f16", wanted=False)
    for number in (0.1, 0.2, 70000.5, -0.4):
        torch.testing.assert_close(
            compiled.function(x, number), trine.add(x, number), rtol=0, atol=0
        )
    assert compiled.forward == [1, 1]  # For the first value, and then for any.


def test_sizes_that_must_match_are_guarded():
    compiled = Compiled(lambda a, b: trine.add(a, b).flatten(), dynamic=True)
    for a, b in [((2, 3), (3,)), ((4, 5), (5,)), ((4, 1), (5,)), ((0, 5), (1,))]:
        assert_gradients(
            lambda m, a, b: (a + b).flatten(), leaf(a), leaf(b), function=compiled.function
        )
    assert len(compiled.forward) == 3
    with pytest.raises(RuntimeError, match="broadcast"):
        compiled.function(leaf((2, 3)), leaf((4,)))


def test_out_is_written_in_its_own_type(device):
    def step(x, out):
        trine.add(x, 2**-14, out=out)
        return trine.add(x, x, out=x) + 1

    compiled = Compiled(step)
    x, out = torch.ones(4, dtype=torch.float16, device=device), torch.empty(4, device=device)
    assert compiled.function(x, out).tolist() == [3] * 4
    assert (x.tolist(), out.tolist()) == ([2] * 4, [1 + 2**-14] * 4)
    assert compiled.forward == [2]
    with pytest.raises(RuntimeError, match="out="):
        compiled.function(x.requires_grad_(), out)


def test_other_arrays_run_outside_the_graph():
    compiled = torch.compile(lambda x: trine.add(x, b=1) * 2, backend="aot_eager")
    assert compiled(np.ones(2, np.float32)).tolist() == [4, 4]


def test_inductor(device):
    """On the GPU, each new number must reach the replay of a CUDA graph."""
    mode = "reduce-overhead" if device == "cuda" else None
    compiled = torch.compile(
        lambda x, w, e: norm(x, w, epsilon=e), fullgraph=True, dynamic=True, mode=mode
    )
    x, weight = leaf((6, 32), device), leaf((32,), device)
    for epsilon in (0.5, 0.25, 2.0, 4.0, 0.125):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.compiler.set_stance("default" if epsilon == 0.5 else "fail_on_recompile"):
            assert_gradients(rms_norm, x, weight, epsilon, function=compiled)


def test_an_exported_program_runs_in_another_process(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return norm(x, 2.0)

    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=rows)
    assert "trine.fused" in program.graph_module.code
    torch.export.save(program, tmp_path / "norm.pt2")
    printed = run_python(
        f"import torch, trine.torch; model = torch.export.load('{tmp_path}/norm.pt2').module();"
        "print(*model(torch.full((5, 4), -3.0)).flatten().tolist())"
    )
    assert [*map(float, printed.split())] == pytest.approx([-2] * 20, rel=1e-5)


def test_forward_and_backward_in_a_cuda_graph(gpu):
    x, weight = leaf((64, 256), gpu), leaf((256,), gpu)

    def step():
        return torch.autograd.grad(trine.tanh_l1(norm(x, weight), 0.5)[2], [x, weight])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    x.detach().mul_(-2).add_(1)
    graph.replay()
    copies = exact_copies([x, weight])
    loss = tanh_l1(ORACLE, rms_norm(ORACLE, *copies), 0.5)[2]
    assert_same_gradients(replayed, torch.autograd.grad(loss, copies))


def test_compiled_code_does_not_depend_on_the_modules_that_are_loaded():
    def both(x):
        return trine.attention(x, x, trine.add(x, x))

    guards = torch._dynamo.explain(both)(torch.ones(1, 1, 1, 8)).out_guards
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]
