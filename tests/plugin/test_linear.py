"""Our kernel for linear layers in FP8 blocks, inside vLLM's own layers."""

import pytest
import torch

from benchmarks.linear import exact_product, one_rank, random_layer
from tests.support import DEVICE, relative_error
from tests.support.engines import configure
from vllm.model_executor.layers.burst import linear, measured
from vllm.platforms.portable import linear as _portable_kernels  # noqa: F401

# bf16's rounding, and that of vLLM's FP8 activations.
OURS, BASE = pytest.approx(0.002, abs=0.002), pytest.approx(0.035, abs=0.025)


@pytest.fixture(scope="module", autouse=True)
def rank():
    torch.manual_seed(0)
    with one_rank(), torch.inference_mode():
        yield


@pytest.fixture
def layer():
    return random_layer(384, 256, DEVICE)


def error(run, layer, rows):
    x = torch.randn(rows, 320, device=DEVICE)[:, 64:]
    return relative_error(run(x), exact_product(layer, x))


def test_few_rows_are_ours_and_many_are_the_bases(layer):
    x = torch.randn(9, 256, device=DEVICE)
    stock, weight = layer(x), layer.weight.data_ptr()
    linear.attach(layer, 8)
    assert error(layer, layer, 8) == OURS
    assert error(layer, layer, 9) == BASE
    assert torch.equal(layer(x), stock) and layer.weight.data_ptr() == weight


@torch.compiler.set_stance("default")  # The portable worker turns compiling off.
def test_one_compiled_graph_takes_both_ways(layer):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    linear.attach(layer, 8)
    compiled = torch.compile(layer, backend=backend, dynamic=True, fullgraph=True)
    assert [error(compiled, layer, rows) for rows in (40, 3, 9)] == [BASE, OURS, BASE]
    assert len(graphs) == 1


def test_a_bias_and_leading_dimensions():
    layer = random_layer(128, 128, DEVICE, bias=True)
    layer.bias.data.normal_()
    linear.attach(layer, 8)
    x = torch.randn(3, 2, 128, device=DEVICE).transpose(0, 1)
    assert relative_error(layer(x), exact_product(layer, x) + layer.bias) < 0.006


def test_weights_in_an_order_of_the_bases_own_are_refused(layer, monkeypatch):
    kernel = layer.quant_method.fp8_linear
    real = kernel.apply_block_scaled_mm
    monkeypatch.setattr(kernel, "apply_block_scaled_mm", lambda *a: real(*a).flip(1))
    with pytest.raises(RuntimeError, match=r"disagrees with .* \(384, 256\)"):
        linear.attach(layer, 8)
    linear.attach(layer, 8, {(384, 256): 8})
    assert not isinstance(kernel.apply_weights, linear.SmallBatchLinear)


@pytest.mark.parametrize(
    ("shapes", "most"), [({(384, 256): 4}, 4), ({(384, 256): 32}, 8), ({(1, 1): 8}, 0)]
)
def test_by_itself_it_keeps_to_what_was_measured(layer, shapes, most):
    linear.attach(layer, 8, shapes)
    for rows in 1, 4, 5, 8, 9:
        assert error(layer, layer, rows) == (OURS if rows <= most else BASE)


def test_a_target_with_no_such_layer_says_so(caplog):
    linear.attach(torch.nn.Linear(2, 2), 8)
    assert "in 0 of the target's 0 linear layers" in caplog.text


@pytest.mark.parametrize("value", [0, 65, "16", 1.5, True])
def test_a_bad_crossover_is_refused_before_any_worker(target, draft, value):
    with pytest.raises(ValueError, match="cannot have linear_crossover="):
        configure(
            target, draft, spec={"speculator_options": {"linear_crossover": value}}
        )


def test_compiled_graphs_are_not_shared_across_the_options(target, draft, monkeypatch):
    def factors(**options):
        spec = {"speculator_options": options}
        return str(configure(target, draft, spec=spec).compile_factors())

    monkeypatch.setattr(measured, "_is_on_card", lambda: False)
    found = {factors(), factors(), factors(small_batch_linear=True)}
    found.add(factors(small_batch_linear=True, linear_crossover=8))
    monkeypatch.setattr(measured, "_is_on_card", lambda: True)
    assert len(found | {factors()}) == 4
