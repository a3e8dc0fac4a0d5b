"""The stand-in refuses, counts and computes what a GPU would."""

import gc
import inspect

import pytest
import torch
import torch.nn.functional as F

from lit_ft._compat.torch import flash_backward, flash_forward
from tests.stand_in import cards
from tests.stand_in.counts import Site, counting

pytestmark = pytest.mark.stand_in
MB = 10**6


def megabytes(count):
    return torch.empty(count * MB, dtype=torch.uint8, device="cuda")


@pytest.fixture
def allocated():
    """Return the bytes that earlier tests still hold, and start a new peak."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


def test_values_and_gradients_are_the_cpus():
    def compute(device):
        generator = torch.Generator().manual_seed(0)
        inputs, weight = (torch.randn(5, 5, generator=generator).to(device).requires_grad_() for _ in range(2))
        loss = F.cross_entropy(F.silu(inputs @ weight.T)[1:], torch.arange(4, device=device) % 3)
        return [loss, *torch.autograd.grad(loss, [inputs, weight])]

    results = compute("cuda")
    assert all(type(tensor) is torch.Tensor and tensor.is_cuda for tensor in results)
    torch.testing.assert_close([tensor.cpu() for tensor in results], compute("cpu"))


def test_autocast_is_cudas():
    matrix = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", torch.float16):
        product = matrix @ matrix
        assert (product.dtype, product.softmax(-1).dtype) == (torch.float16, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert (matrix @ matrix).dtype == torch.float32


MIXES = {
    "add": lambda on_gpu, on_cpu: on_gpu + on_cpu,
    "matmul": lambda on_gpu, on_cpu: on_cpu.float() @ on_gpu.float(),
    "cat": lambda on_gpu, on_cpu: torch.cat([on_gpu, on_cpu]),
    "embedding": lambda on_gpu, on_cpu: F.embedding(on_cpu, on_gpu.float()),
    "gather": lambda on_gpu, on_cpu: on_gpu.gather(0, on_cpu),
    "a scalar as the output": lambda on_gpu, on_cpu: on_cpu.sum().add_(on_gpu.sum()),
    "indices for a CPU tensor": lambda on_gpu, on_cpu: on_cpu[on_gpu],
}


@pytest.mark.parametrize("mix", MIXES)
def test_mixed_devices_raise(mix):
    on_cpu = torch.eye(2, dtype=torch.long)
    with pytest.raises(RuntimeError, match="same device"):
        MIXES[mix](on_cpu.cuda(), on_cpu)


def test_a_cpu_scalar_and_cpu_indices_are_taken_but_numpy_is_refused():
    values = torch.arange(3, device="cuda")
    assert (values * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]
    with pytest.raises(TypeError, match="cuda"):
        values.numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_new_memory_is_nan(dtype):
    assert torch.empty(100, dtype=dtype, device="cuda").isnan().all()
    grown = torch.zeros(2, dtype=dtype, device="cuda").resize_(4)
    assert grown.isnan().tolist() == [False, False, True, True]


def test_memory_is_counted_until_its_last_view_is_gone(allocated):
    first = megabytes(3)
    view = (first + 1)[:10]
    del first
    assert torch.cuda.memory_allocated() - allocated == 3 * MB
    del view
    assert torch.cuda.memory_allocated() == allocated
    assert torch.cuda.max_memory_allocated() - allocated == 6 * MB


def test_the_limit_raises_out_of_memory(allocated):
    with cards.using(memory=allocated + 5 * MB):
        held = megabytes(3)
        assert torch.cuda.mem_get_info() == (2 * MB, allocated + 5 * MB)
        for allocate in (lambda: megabytes(3), lambda: held + 1, lambda: megabytes(10**7)):
            with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
                allocate()
        assert megabytes(2).is_cuda
    assert megabytes(3).is_cuda


def test_a_freed_storage_cannot_be_read(allocated):
    weight = megabytes(1)
    weight.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == allocated
    with pytest.raises(RuntimeError, match="illegal memory access"):
        weight.sum()


def test_launches_are_counted_with_their_place_and_views_are_free():
    matrix = torch.ones(4, 4, device="cuda")
    with counting() as counts:
        line = inspect.currentframe().f_lineno + 1
        (matrix.T[1:] @ matrix).view(-1).exp().exp()
        torch.empty_like(matrix)
    place = f"tests/stand_in/test_device.py:{line}"
    assert counts.launches == {Site("mm", place): 1, Site("exp", place): 2}
    assert not counts.syncs


def test_a_backward_pass_is_counted_too():
    output = torch.ones(4, device="cuda", requires_grad=True).exp()
    grad = torch.ones_like(output)
    with counting() as counts:
        output.backward(grad)
    assert counts.launches == {Site("mul", "autograd"): 1}


SYNCS = {
    "item": (1, lambda values: values[0].item()),
    "if": (1, lambda values: bool(values.any())),
    "tolist": (1, lambda values: values.tolist()),
    "mask": (1, lambda values: values[values > 0]),
    "nonzero": (1, lambda values: values.nonzero()),
    "a list as an index": (1, lambda values: values[[0, 2]]),
    "upload": (1, lambda values: torch.tensor([1, 2], device="cuda")),
    "download to pageable memory": (1, lambda values: torch.empty(3).copy_(values, non_blocking=True)),
    "synchronize": (1, lambda values: torch.cuda.synchronize()),
    "repeat": (1, lambda values: torch.repeat_interleave(values)),
    "repeat to a known size": (0, lambda values: torch.repeat_interleave(values, output_size=3)),
    "upload without a wait": (0, lambda values: torch.ones(3).pin_memory().to("cuda", non_blocking=True)),
    "download to pinned memory": (0, lambda values: torch.empty(4, pin_memory=True)[1:].copy_(values, True)),
    "where": (0, lambda values: torch.where(values > 0, values, 0)),
}


@pytest.mark.parametrize("name", SYNCS)
def test_syncs_are_counted_with_their_place(name):
    expected, function = SYNCS[name]
    values = torch.arange(3, device="cuda")
    with counting() as counts:
        function(values)
    places = [site.place for site in counts.syncs.elements()]
    assert places == [f"tests/stand_in/test_device.py:{function.__code__.co_firstlineno}"] * expected


def test_the_sync_debug_mode_raises():
    values = torch.arange(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            values.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_compiled_graph_is_one_launch_and_holds_only_its_outputs(allocated):
    compiled = torch.compile(lambda values: (values + 1) * (values + 2))
    values = megabytes(1).fill_(1)
    compiled(values)
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        result = compiled(values)
    assert counts.launches.total() == 1
    assert torch.cuda.max_memory_allocated() - allocated == 2 * MB
    assert result[0] == 6


def test_a_graph_replays_on_the_same_memory_in_one_launch():
    values, weights = torch.ones(3, device="cuda"), torch.full((3,), 2.0, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = (values + 1)[1:] * weights[1:]
    assert output.isnan().all()

    values.fill_(4)
    with counting() as counts:
        graph.replay()
    assert output.tolist() == [10, 10] and counts.launches.total() == 1

    weights = weights.clone()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_the_device_has_its_own_random_state():
    torch.manual_seed(0)
    host_state = torch.get_rng_state()
    first, second = (torch.rand(4, device="cuda") for _ in range(2))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first, second)
    torch.cuda.manual_seed(0)
    assert torch.equal(torch.rand(4, device="cuda"), first)


@pytest.mark.parametrize(
    ("name", "capability"), [("T4", (7, 5)), ("A100", (8, 0)), ("RTX 4090", (8, 9)), ("H100", (9, 0))]
)
def test_cards_are_chosen_by_name(name, capability):
    with cards.using(name):
        assert name in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.is_bf16_supported(including_emulation=False) == (name != "T4")


def attention_inputs(dtype):
    """Return queries, keys and values of (tokens, heads, head_dim), with two query heads for each key head."""
    torch.manual_seed(0)
    return [torch.randn(7, heads, 8).to("cuda", dtype).requires_grad_() for heads in (4, 2, 2)]


def attend(inputs, sees):
    """Return the output of `scaled_dot_product_attention` as (tokens, heads, head_dim), and the inputs' gradients."""
    heads_first = [states.transpose(0, 1)[None] for states in inputs]
    output = F.scaled_dot_product_attention(*heads_first, sees, enable_gqa=True)[0].transpose(0, 1)
    return [output, *torch.autograd.grad(output, inputs, output.detach())]


def on_cpu_in_fp32(tensors):
    return [tensor.detach().float().cpu().requires_grad_() for tensor in tensors]


def test_sdpa_gives_the_cpus_values_in_one_launch_each_way():
    inputs = attention_inputs(torch.float32)
    sees = torch.ones(7, 7, dtype=torch.bool).tril()
    with counting() as counts:
        results = attend(inputs, sees.cuda())
    torch.testing.assert_close(on_cpu_in_fp32(results), attend(on_cpu_in_fp32(inputs), sees))
    assert sum("attention" in site.name for site in counts.launches.elements()) == 2


def test_rms_norm_gives_the_cpus_values_in_one_launch_each_way():
    def compute(inputs, weight):
        output = F.rms_norm(inputs, weight.shape, weight, 1e-5)
        return [output, *torch.autograd.grad(output, [inputs, weight], output.detach())]

    inputs = [torch.randn(shape).cuda().requires_grad_() for shape in ((3, 2, 8), (8,))]
    with counting() as counts:
        results = compute(*inputs)
    torch.testing.assert_close(on_cpu_in_fp32(results), compute(*on_cpu_in_fp32(inputs)))
    assert counts.launches.total() == 2


def test_flash_attention_gives_the_cpus_values_and_needs_ampere():
    inputs = attention_inputs(torch.float16)
    bounds = torch.tensor([0, 2, 7], dtype=torch.int32, device="cuda")
    layout = bounds, bounds, 5, 5
    window = {"window_size_left": 2, "window_size_right": 0}
    with torch.no_grad():
        output, logsumexp, *dropout_state = flash_forward(inputs, layout, 0.0, **window)
        grads = flash_backward((output, *inputs, output, logsumexp), layout, 0.0, dropout_state, **window)

    sees = torch.block_diag(torch.ones(2, 2), torch.ones(5, 5)).tril().triu(-2).bool()
    expected = attend(on_cpu_in_fp32(inputs), sees)
    torch.testing.assert_close(on_cpu_in_fp32([output, *grads]), expected, atol=0.01, rtol=0.01)
    with cards.using("T4"), pytest.raises(RuntimeError, match="Ampere"):
        flash_forward(inputs, layout, 0.0, **window)


def test_bitsandbytes_quantizes_on_the_device():
    functional = pytest.importorskip("bitsandbytes.functional")
    weight = torch.randn(8, 64)
    expected = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    packed, state = functional.quantize_4bit(weight.cuda(), quant_type="nf4")
    assert torch.equal(functional.dequantize_4bit(packed, state).cpu(), expected)

    state.absmax = state.absmax.cpu()
    with pytest.raises(RuntimeError, match="same device"):
        functional.dequantize_4bit(packed, state)
