#!/usr/bin/env python3
"""Times PyTorch at its best on the best-of-N job, with random weights: cuBLASLt's products alone, then whole requests.

The prompt is computed once, every step is a CUDA graph, and there is no HTTP, tokenizing or scheduling. Needs torch.
"""

import argparse
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend
from torch_model import Batch, Model, attend_causally
from torch_products import (
    LAYER_PRODUCTS,
    Format,
    Matrix,
    Shape,
    Timing,
    Workload,
    captured,
    elapsed,
    fastest,
    formats_of,
    latency_bound,
    layouts,
    noise,
    steady_seconds,
    throughput_bound,
    time_products,
)

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
# Swapped operands need their readers compiled again, so they are tried in the model only for this share of a layer.
WORTHWHILE_SAVING = 0.02
LATENCY_ROUNDS = 3
START = time.perf_counter()


@dataclass(frozen=True)
class Served:
    clients: int
    seconds: float
    prefill_attention: str
    swapped: list[str]
    mean_logprob: float


def log(message: str) -> None:
    print(f"{time.perf_counter() - START:5.1f} s: {message}", file=sys.stderr, flush=True)


def save(results: dict[str, Any], path: Path | None) -> None:
    """Called after each result, so that a later failure loses only its own."""
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")


def in_format(timings: list[Timing], form: Format) -> list[Timing]:
    return [timing for timing in timings if timing.format == form.name]


def print_products(timings: list[Timing], formats: list[Format], shape: Shape, work: Workload) -> None:
    print("Products alone, in µs. * marks the weights as the left operand. The rates are the fastest format's.\n")
    print(f"{'product':14}{'rows':>6}", *(f"{form.name:>9} " for form in formats), f"{'TOP/s':>7}{'GB/s':>7}")
    sizes = {form.name: form.operand.itemsize for form in formats}
    for product, (outputs, inputs) in shape.matrices().items():
        for rows in sorted({timing.rows for timing in timings}):
            each = [fastest(in_format(timings, form), product, rows) for form in formats]
            best = fastest(timings, product, rows)
            weight_rate = outputs * inputs / best.seconds
            cells = (f"{timing.seconds * 1e6:9.1f}{'*' if timing.swapped else ' '}" for timing in each)
            rates = f"{2 * rows * weight_rate / 1e12:7.0f}{sizes[best.format] * weight_rate / 1e9:7.0f}"
            print(f"{product:14}{rows:6}", *cells, rates)
    print(f"\n{'':32}{'one client (s)':>16}{'requests a second':>20}")
    subsets = {form.name: in_format(timings, form) for form in formats} | {"the fastest of each": timings}
    for name, subset in subsets.items():
        print_row(f"Products, {name}", latency_bound(subset, shape, work), throughput_bound(subset, shape, work))


def print_row(label: str, latency: float, throughput: float) -> None:
    print(f"{label:32}{latency:16.3f}{throughput:20.2f}", flush=True)


def can_multiply(form: Format, device: torch.device) -> bool:
    """Tries every layout that will be timed, so that a library without one format still times the others."""
    matrix = Matrix(noise(128, 128, device=device), form)
    try:
        for rows, swapped in layouts(form, 8):
            matrix.multiply(form.quantize(noise(rows, 128, device=device)), swapped)
    except RuntimeError as error:
        log(f"{form.name} products cannot run here: {error}")
        return False
    return True


def fastest_format(timings: list[Timing], formats: list[Format], shape: Shape, work: Workload) -> Format:
    def cost(form: Format) -> float:
        own = in_format(timings, form)
        return latency_bound(own, shape, work) / throughput_bound(own, shape, work)

    return min(formats, key=cost)


def fastest_attention(batch: Batch, names: list[str], window: float) -> str:
    shape = batch.model.shape
    heads = partial(noise, batch.work.chunk_requests, batch.work.input_tokens, device=batch.device)
    queries = heads(shape.heads, shape.head_dim)
    keys = heads(shape.kv_heads, shape.head_dim)
    values = heads(shape.kv_heads, shape.head_dim)
    seconds = {}
    for name in names:
        step = partial(attend_causally, queries, keys, values, BACKENDS[name])
        try:
            # By itself first, since an error during a capture would spoil the stream.
            step()
        except RuntimeError as error:
            log(f"{name} attention cannot run here: {error}")
            continue
        seconds[name] = steady_seconds(step, batch.device, window)
        log(f"{name} attention takes {seconds[name] * 1e6:.0f} µs for {batch.work.chunk_rows} rows")
    if not seconds:
        sys.exit("none of the attention back ends can run here")
    return min(seconds, key=seconds.__getitem__)


def try_swapping(batch: Batch, step: Callable[[], object], rows: int, timings: list[Timing], window: float) -> None:
    """Keeps the operand orders that won alone if they also win in the step, whose kernels then read by column."""
    padded_rows = batch.model.form.padded(rows)
    own = [timing for timing in in_format(timings, batch.model.form) if timing.padded_rows == padded_rows]
    usual = [timing for timing in own if not timing.swapped]
    layer = sum(fastest(usual, product, rows).seconds for product in LAYER_PRODUCTS)
    swaps = {
        (product, padded_rows)
        for product in LAYER_PRODUCTS
        if fastest(usual, product, rows).seconds - fastest(own, product, rows).seconds > WORTHWHILE_SAVING * layer
    }
    if not swaps:
        return
    before = steady_seconds(step, batch.device, window)
    batch.swapped |= swaps
    after = steady_seconds(step, batch.device, window)
    log(f"swapping {sorted(swaps)} takes a step from {before * 1e3:.2f} to {after * 1e3:.2f} ms")
    if after >= before:
        batch.swapped -= swaps


def run_each_kind_of_step(batch: Batch) -> None:
    """Compiles kernels and builds the libraries' plans, which cannot be done while a graph is being captured."""
    batch.prefill(0)
    batch.finish_prefill()
    batch.decode(1)


def serve(model: Model, work: Workload, timings: list[Timing], args: argparse.Namespace, rounds: int) -> Served:
    # The compiler's reference cycles can keep earlier graphs alive, and freeing one would break a capture.
    gc.collect()
    batch = Batch(model, work)
    attention = fastest_attention(batch, args.attention, args.window)
    batch.prefill_backend = BACKENDS[attention]
    run_each_kind_of_step(batch)
    log(f"compiled for a batch of {work.clients}")
    try_swapping(batch, partial(batch.prefill, 0), work.chunk_rows, timings, args.window)
    try_swapping(batch, partial(batch.decode, 1), work.candidates, timings, args.window)
    run_each_kind_of_step(batch)
    gc.collect()
    run_steps = captured(batch.steps(), batch.device)
    log("captured")

    def answer() -> None:
        run_steps()
        batch.best_replies()

    answer()
    seconds = statistics.median(elapsed(answer, batch.device) for _ in range(rounds))
    if not batch.logprobs.isfinite().all():
        sys.exit("the peer's activations overflowed, so its times mean nothing")
    log(f"served in {seconds:.3f} s")
    swapped = [f"{product} at {rows} rows" for product, rows in sorted(batch.swapped)]
    return Served(work.clients, seconds, attention, swapped, batch.logprobs.mean().item())


def compile_only(shape: Shape, work: Workload, form: Format, device: torch.device) -> None:
    # The last layer's prefill stops at attention, so the one layer is listed twice.
    model = Model.random(replace(shape, layers=1), form, device)
    model.layers.append(replace(model.layers[0]))
    for clients in (1, work.clients):
        run_each_kind_of_step(Batch(model, replace(work, clients=clients)))
        log(f"compiled {form.name} for a batch of {clients}")


def measure(
    shape: Shape, work: Workload, formats: list[Format], device: torch.device, args: argparse.Namespace
) -> None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    print(f"PyTorch {torch.__version__} on {name}, at the shape {args.shape.name}, with random weights.")
    print(f"{work.input_tokens} tokens in, best of {work.best_of}, {work.output_tokens} out.\n", flush=True)
    timings = time_products(shape, work, formats, device, args.window)
    log("timed the products")
    print_products(timings, formats, shape, work)
    results = {
        "device": name,
        "torch": torch.__version__,
        "workload": asdict(work),
        "products_latency_seconds": latency_bound(timings, shape, work),
        "products_requests_per_second": throughput_bound(timings, shape, work),
        "products": [asdict(timing) for timing in timings],
    }
    save(results, args.json)
    if args.products_only:
        return

    form = fastest_format(timings, formats, shape, work)
    model = Model.random(shape, form, device)
    alone = serve(model, replace(work, clients=1), timings, args, LATENCY_ROUNDS)
    results |= {"format": form.name, "latency_seconds": alone.seconds, "batches": [asdict(alone)]}
    save(results, args.json)
    together = serve(model, work, timings, args, rounds=1)
    results |= {"requests_per_second": work.clients / together.seconds, "batches": [asdict(alone), asdict(together)]}
    save(results, args.json)
    print_row(f"Whole requests, {form.name}", alone.seconds, work.clients / together.seconds)
    print("\nThe products' rate takes every row at its product's best time for a row, at any of the sizes above.")
    for served in (alone, together):
        print(
            f"A batch of {served.clients}: {served.seconds:.3f} s, with {served.prefill_attention} attention in prefill"
            f" and swapped operands in {', '.join(served.swapped) or 'no product'}."
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for rehearsals")
    parser.add_argument(
        "--compiler", choices=["inductor", "aot_eager"], help="default: on a CPU aot_eager, which only traces"
    )
    parser.add_argument("--products-only", action="store_true", help="time the GEMMs, and no whole request")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--compile-only", action="store_true", help="fill the compiler's cache for the first format")
    parser.add_argument("--formats", nargs="+", choices=["fp8", "int8", "bf16"], help="default: all that the card has")
    parser.add_argument("--attention", nargs="+", choices=BACKENDS, help="prefill's back ends to try (default: both)")
    numbers = {"clients": 32, "input-tokens": 1024, "best-of": 8, "output-tokens": 64, "chunk-tokens": 2048}
    for flag, default in {**numbers, "top-k": 40}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--window", type=float, default=0.02, metavar="SECONDS", help="how long a product is timed")
    args = parser.parse_args()
    if min(args.clients, args.input_tokens, args.best_of, args.top_k, args.temperature, args.window) <= 0:
        parser.error("counts, the temperature and the window must be positive")
    if args.output_tokens < 2:
        parser.error("--output-tokens must be at least 2, so that there is a decode step")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. --device cpu rehearses without one")
    args.attention = args.attention or list(BACKENDS)
    args.compiler = args.compiler or ("inductor" if args.device == "cuda" else "aot_eager")
    return args


def main() -> None:
    args = parse_arguments()
    device = torch.device(args.device)
    formats = [form for form in formats_of(device) if not args.formats or form.name in args.formats]
    formats = [form for form in formats if can_multiply(form, device)]
    if not formats:
        sys.exit("this card has none of those formats")
    shape = Shape.read(args.shape)
    work = Workload(
        clients=args.clients,
        input_tokens=args.input_tokens,
        best_of=args.best_of,
        output_tokens=args.output_tokens,
        chunk_tokens=args.chunk_tokens,
        top_k=args.top_k,
        temperature=args.temperature,
    )
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    # A function is compiled for each number of rows and each operand order.
    torch._dynamo.config.recompile_limit = 32
    if args.compiler != "inductor":
        torch.compiler.set_stance(force_backend=args.compiler)
    if args.compile_only:
        compile_only(shape, work, formats[0], device)
    else:
        measure(shape, work, formats, device, args)


if __name__ == "__main__":
    main()
