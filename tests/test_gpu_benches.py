"""The PyTorch peer computes what transformers does, so its times are those of the whole job.

With a GPU, this checks the compiled kernels and the CUDA graphs. Without one, it checks the graphs that
torch.compile traces.
"""

import importlib
from functools import partial

import pytest
import transformers
from conftest import ROOT

# The error as a share of the logits' spread. Dropping a candidate's own tail from attention gives over 0.5.
TOLERANCES = {"f32": 1e-4, "bf16": 0.04, "int8": 0.15, "fp8": 0.25}


@pytest.fixture
def device(torch):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=None if device.type == "cuda" else "aot_eager"):
        yield device


@pytest.fixture
def products(torch, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    return importlib.import_module("torch_products")


@pytest.fixture
def peer(products):
    return importlib.import_module("torch_model")


@pytest.fixture
def shape(products):
    return products.Shape(
        layers=3,
        hidden=192,
        mlp=320,
        heads=4,
        kv_heads=2,
        head_dim=64,
        vocabulary=2048,
        rope_theta=1e4,
        norm_epsilon=1e-5,
    )


@pytest.fixture
def work(products):
    return products.Workload(
        clients=4, input_tokens=11, best_of=3, output_tokens=7, chunk_tokens=22, top_k=5, temperature=1.0
    )


@pytest.fixture
def reference(torch, shape):
    config = transformers.MistralConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        rms_norm_eps=shape.norm_epsilon,
        initializer_range=shape.hidden**-0.5,
    )
    model = transformers.MistralForCausalLM(config)
    model.model.embed_tokens.weight.normal_()
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.uniform_(0.7, 1.3)
    return model


def copy_of(reference, torch, peer, shape, form, device):
    def matrix(*modules):
        return peer.Matrix(torch.cat([module.weight for module in modules]).to(device), form)

    def weights(module):
        return module.weight.detach().to(device, form.working)

    def copy_layer(layer):
        matrices = {
            "qkv": matrix(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            "attention_out": matrix(layer.self_attn.o_proj),
            "gate_up": matrix(layer.mlp.gate_proj, layer.mlp.up_proj),
            "down": matrix(layer.mlp.down_proj),
        }
        return peer.Layer(weights(layer.input_layernorm), weights(layer.post_attention_layernorm), matrices)

    body = reference.model
    layers = [copy_layer(layer) for layer in body.layers]
    return peer.Model(shape, form, weights(body.embed_tokens), layers, weights(body.norm), matrix(reference.lm_head))


@pytest.mark.parametrize("swapped", [False, True], ids=["usual", "swapped"])
@pytest.mark.parametrize("name", TOLERANCES)
def test_the_peer_has_the_logits_of_transformers(torch, products, peer, device, shape, work, reference, name, swapped):
    forms = {form.name: form for form in products.formats_of(device)}
    if device.type == "cpu":
        forms["f32"] = products.Format("f32", torch.float32, working=torch.float32)
    if name not in forms:
        pytest.skip(f"the peer has no {name} on this device")
    form = forms[name]
    batch = peer.Batch(copy_of(reference, torch, peer, shape, form, device), work)
    if swapped:
        row_counts = [form.padded(work.candidates), form.padded(work.chunk_rows)]
        batch.swapped = {(product, rows) for product in shape.matrices() for rows in row_counts}

    logits = torch.zeros(work.candidates, work.output_tokens, shape.vocabulary, device=device)

    def keep_logits(index, step):
        logits[:, index] = step().read()[: work.candidates]

    steps = batch.steps()
    drawing = steps[-work.output_tokens :]
    steps[-work.output_tokens :] = [partial(keep_logits, index, step) for index, step in enumerate(drawing)]
    for step in steps:
        step()
    # New prompts, so that nothing left by the first pass is right.
    batch.prompts.random_(shape.vocabulary)
    products.captured(steps, device)()

    logits = logits.cpu()
    replies = batch.tokens[:, : work.candidates].t().cpu()
    texts = torch.cat([batch.prompts.cpu().repeat_interleave(work.best_of, dim=0), replies[:, :-1]], dim=1)
    expected = reference(texts).logits[:, work.input_tokens - 1 :]
    errors = (logits - expected).square().mean(-1).sqrt() / expected.std()
    print(f"prefill {errors[:, 0].max():.5f}, decode {errors[:, 1:].max():.5f}")
    assert errors.max() < TOLERANCES[name]

    assert len(replies.unique(dim=0)) == work.candidates
    assert (logits.gather(2, replies[..., None]) >= logits.topk(work.top_k).values[..., -1:]).all()
    logprobs = logits.log_softmax(-1).gather(2, replies[..., None])[..., 0]
    torch.testing.assert_close(batch.logprobs.t().cpu(), logprobs, atol=1e-3, rtol=0)
    best = logprobs.sum(1).view(work.clients, -1).argmax(1)
    by_request = replies.unflatten(0, (work.clients, -1))
    assert batch.best_replies() == by_request[range(work.clients), best].tolist()


def test_the_bounds_count_the_products_that_the_peer_runs(products, peer, device, shape, work, monkeypatch):
    weights_by_rows = []
    multiply = products.Matrix.multiply

    def counting(matrix, activations, swapped):
        weights_by_rows.append(matrix.values.numel() * len(activations))
        return multiply(matrix, activations, swapped)

    monkeypatch.setattr(products.Matrix, "multiply", counting)
    for step in peer.Batch(peer.Model.random(shape, products.BF16, device), work).steps():
        step()

    # A library that takes a second for each multiply-add.
    timings = [
        products.Timing(product, rows, "bf16", rows, False, rows * outputs * inputs)
        for product, (outputs, inputs) in shape.matrices().items()
        for rows in (work.best_of, work.input_tokens)
    ]
    seconds = sum(weights_by_rows) / work.clients
    assert products.latency_bound(timings, shape, work) == pytest.approx(seconds)
    assert products.throughput_bound(timings, shape, work) == pytest.approx(1 / seconds)


def test_an_attention_back_end_that_cannot_run_is_passed_over(products, peer, device, shape, work):
    batch = peer.Batch(peer.Model.random(shape, products.BF16, device), work)
    # A CPU has no cuDNN.
    usable = ["flash"] if device.type == "cpu" else ["cudnn", "flash"]
    assert importlib.import_module("gpu_peer").fastest_attention(batch, ["cudnn", "flash"], 0.001) in usable
