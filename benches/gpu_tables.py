"""Turns the results of scripts/gpu-report into report.md. A row is there once its stage has been tried."""

import csv
from collections.abc import Iterable
from typing import Any

from gpu_results import Results
from gpu_stages import DRAFT_ACCEPTANCE, OPTIMIZATIONS, ROOT, Settings

MISSING = "missing"
TARGET_SECONDS = 3.7
FAILED_LOG_LINES = 25

Row = list[str]


def number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.4g}"


def ratio(above: float | None, below: float | None) -> str:
    return number(above / below if above is not None and below else None)


def table(heading: str, remark: str, columns: Row, rows: Iterable[Row]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    head = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    return "\n".join([f"## {heading}", "", *([remark, ""] if remark else []), *head, *lines, ""]) if lines else ""


def fenced(lines: list[str]) -> str:
    """Indented, so that a model's text cannot end the block."""
    return "".join(f"    {line}\n" for line in lines)


class Tables:
    def __init__(self, results: Results, settings: Settings) -> None:
        self.results = results
        self.settings = settings
        self.sizes = settings.sizes

    def has_run(self, stage: str) -> bool:
        return stage in self.results.verdicts and self.results.verdicts[stage].seconds is not None

    def levels(self, stage: str) -> list[dict[str, Any]]:
        return list(self.results.figures(stage).get("latencies", []))

    def at(self, stage: str, clients: int, key: str) -> float | None:
        return next((float(level[key]) for level in self.levels(stage) if level["batch_size"] == clients), None)

    def ends(self, stage: str) -> tuple[float | None, float | None]:
        """One client's latency, and the throughput of a saturated card."""
        return self.at(stage, 1, "latency_mean"), self.at(stage, self.sizes.saturating_clients, "throughput")

    def throughput_3p7s(self, stage: str) -> str:
        """The figure, or the bound that follows if the levels are all on one side of the target."""
        levels = self.levels(stage)
        if (figure := self.results.figures(stage).get("throughput_3p7s")) or not levels:
            return number(figure)
        if levels[-1]["latency_mean"] < TARGET_SECONDS:
            return f"over {number(levels[-1]['batch_size'] / TARGET_SECONDS)}"
        return f"under {number(levels[0]['batch_size'] / TARGET_SECONDS)}"

    def selftest(self) -> str:
        if not self.has_run("selftest"):
            return ""
        checks = self.results.figures("selftest").get("checks", [])
        failed = [
            f"{check['shape']}: {check['name']}: error {check['error']}" for check in checks if not check["passed"]
        ]
        summary = f"{len(checks)} checks, {len(failed)} failed." if checks else "It did not finish."
        return f"## Self-test\n\n{summary}\n\n{fenced(failed[:20])}".rstrip() + "\n"

    def dropped(self) -> str:
        warnings = self.results.logged(r"WARN (doing without .*)")
        return f"## Optimizations that were dropped\n\n{fenced(warnings)}" if warnings else ""

    def trained(self) -> str:
        figures = self.results.figures("trained")
        keys = ["quantize_seconds", "mean_gap", "kl_top20_and_rest", "perplexity", "reference_perplexity"]
        rows = [[profile, *(number(figures.get(profile, {}).get(key)) for key in keys)] for profile in ("q4", "s0")]
        columns = [
            "",
            "Quantizing (s)",
            "Mean gap in log-probability",
            "KL divergence",
            "Perplexity",
            "In transformers",
        ]
        remark = "Quantized on the card, served best of 8, and held against transformers."
        return table("Trained weights", remark, columns, rows if self.has_run("trained") else [])

    def workloads(self) -> str:
        usual = f"{self.sizes.input_tokens} in, {self.sizes.output_tokens} out"
        workloads = [
            ("q4", f"q4, {usual}", "none"),
            ("q4-reward", "q4, with a GPT-2 reward model", "none"),
            ("q4-published", "q4, as MKML ran it", "L40S: 1.84 s, 1.47"),
            ("q4-drafts", f"q4, with a drafter whose acceptance is forced to {DRAFT_ACCEPTANCE}", "none"),
            ("s0", f"s0, {usual}", "A100: 1.87 s, 1.36 to 1.48"),
            (
                "q4-long",
                f"q4, {2 * self.sizes.input_tokens} in, {self.sizes.long_output_tokens} out",
                "L40S: 2.35 s, 0.74",
            ),
        ]
        rows = [
            [label, *map(number, self.ends(stage)), self.throughput_3p7s(stage), published]
            for stage, label, published in workloads
            if self.has_run(stage)
        ]
        remark = (
            "Random weights, best of 8, over HTTP. MKML's runs had penalties, stop words and a reward model, "
            "as only the row "
            '"as MKML ran it" has. Random weights seldom draw a stop word, so its replies are longer than real ones.'
        )
        columns = ["", "One client (s)", self.saturated(), "throughput_3p7s", "MKML's latency and throughput_3p7s"]
        return table("Workloads", remark, columns, rows)

    def saturated(self) -> str:
        return f"{self.sizes.saturating_clients} clients (requests/s)"

    def latencies(self) -> str:
        keys = ["batch_size", "latency_mean", "latency_p90", "throughput"]
        rows = [[number(level[key]) for key in keys] for level in self.levels("q4")]
        return table("q4's latencies", "", ["Clients", "Mean (s)", "p90 (s)", "Requests/s"], rows)

    def predictions(self, card: str) -> str:
        rows = []
        for it in csv.DictReader((ROOT / "benches/predicted.csv").read_text().splitlines()):
            measured = self.at(it["stage"], int(it["clients"]), "latency_mean")
            if it["card"] in card and measured:
                label = f"{it['stage']}, {it['clients']} clients"
                rows.append([label, it["seconds"], number(measured), ratio(measured, float(it["seconds"]))])
        remark = (
            "Mean latency. The predictions are the scheduler's against a roofline, for the default shape and workload."
        )
        return table("Predictions", remark, ["", "Predicted (s)", "Measured (s)", "Ratio"], rows)

    def comparisons(self) -> str:
        def beside(base: str, label: str, latency: float | None, throughput: float | None) -> Row:
            own_latency, own_throughput = self.ends(base)
            return [
                label,
                number(latency),
                number(throughput),
                ratio(latency, own_latency),
                ratio(own_throughput, throughput),
            ]

        def peer(stage: str, prefix: str) -> tuple[float | None, float | None]:
            figures = self.results.figures(stage)
            return figures.get(f"{prefix}latency_seconds"), figures.get(f"{prefix}requests_per_second")

        again = "q4-again" if self.has_run("q4-again") else "q4"
        gemms = ("peer-gemms", "q4") if self.has_run("peer-gemms") else ("peer", again)
        rows = {
            gemms[0]: [beside(gemms[1], "q4 against PyTorch's GEMMs alone", *peer(gemms[0], "products_"))],
            "peer-url": [beside(again, "q4 against the server at PEER_URL", *self.ends("peer-url"))],
            "s0-one-pass": [beside("s0", "s0 against s0 without second passes", *self.ends("s0-one-pass"))],
        }
        rows.setdefault("peer", []).append(beside(again, "q4 against PyTorch's whole requests", *peer("peer", "")))
        for name in OPTIMIZATIONS:
            rows[f"without-{name}"] = [beside("q4", f"q4 against q4 without {name}", *self.ends(f"without-{name}"))]
        remark = "The figures are the second's of each pair. "
        remark += "The ratios say how many times as fast the first is, in the same part."
        columns = ["", "One client (s)", self.saturated(), "Ratio, one client", "Ratio, saturated"]
        return table(
            "Comparisons", remark, columns, [row for stage in rows if self.has_run(stage) for row in rows[stage]]
        )

    def fine_tunes(self) -> str:
        base, tuned = (self.at(stage, self.sizes.lora_clients, "throughput") for stage in ("lora-base", "lora"))
        remark = f"Rank 16 on every projection, with each client on its own of {self.sizes.lora_count}. "
        remark += "The target share is 0.90."
        row = [f"{self.sizes.lora_clients} clients", number(base), number(tuned), ratio(tuned, base)]
        columns = ["", "Base (requests/s)", "Fine-tunes (requests/s)", "Share"]
        return table("Fine-tunes", remark, columns, [row] if self.has_run("lora") else [])

    def prompt_cache(self) -> str:
        sizes = self.sizes
        uncached, cached = (self.at(stage, sizes.chat_clients, "throughput") for stage in ("chat-uncached", "chat"))
        remark = (
            f"{sizes.live_chats} live chats with stable truncation, a KV cache of {sizes.chat_kv_cache} "
            "and a host cache of "
            f"{sizes.chat_host_cache}. The target ratio is 1.8."
        )
        row = [f"{sizes.chat_clients} clients", number(uncached), number(cached), ratio(cached, uncached)]
        row.append(number(self.at("chat", sizes.chat_clients, "cached_share")))
        columns = ["", "Uncached (requests/s)", "Cached (requests/s)", "Ratio", "Share of prompt tokens cached"]
        return table("The prompt cache", remark, columns, [row] if self.has_run("chat") else [])

    def floors(self) -> str:
        figures = self.results.figures("kernels")
        ceilings = figures.get("ceilings", {})
        rates = [ratio(ceilings.get("bytes_per_second"), 1e9), ratio(ceilings.get("int8_operations_per_second"), 1e12)]
        keys = ["latency_seconds", "requests_per_second"]
        rows = [
            [name, *rates, *(number(figures.get(f"{name}_floor", {}).get(key)) for key in keys)]
            for name in ("q4", "s0")
        ]
        remark = "The ceilings are measured. The floors are arithmetic from them, for 1,024 in, best of 8 and 64 out."
        columns = ["", "GB/s", "int8 TOP/s", "Least latency (s)", "Most requests/s"]
        return table("Floors", remark, columns, rows if self.has_run("kernels") else [])

    def kernels(self) -> str:
        rows = [
            [
                f"{it['kernel']}, bound by {it['bound']}",
                *(number(it[key]) for key in ("rows", "microseconds", "share_of_ceiling")),
            ]
            for it in self.results.figures("kernels").get("timings", [])
        ]
        return table("Kernels", "", ["", "Rows", "µs", "Share of the ceiling"], rows)

    def stages(self) -> str:
        verdicts = self.results.verdicts
        rows = [[name, it.status, "" if it.seconds is None else number(it.seconds)] for name, it in verdicts.items()]
        remark = "The quantize stages take 4 layers and both tables. MKML took 285 s (q4) and 48 s (s0) over all 40."
        text = table("Stages", remark if self.has_run("quantize-q4") else "", ["", "Outcome", "Seconds"], rows)
        for name in filter(lambda name: verdicts[name].is_fault and self.has_run(name), verdicts):
            ending = self.results.text(name, "log").splitlines()[-FAILED_LOG_LINES:]
            text += f"\nThe log of {name} ends:\n\n{fenced(ending)}"
        return text


def report(results: Results, settings: Settings) -> str:
    card = next(iter(results.logged(r"suits the kernels: (.*)")), "an unknown card")
    tables = Tables(results, settings)
    sections = [
        f"# mkml on {card}\n",
        f"The shape is {settings.shape.name}. results.tar.gz has each stage's log, JSON and plot.\n",
        tables.selftest(),
        tables.dropped(),
        tables.trained(),
        tables.workloads(),
        tables.latencies(),
        tables.predictions(card),
        tables.comparisons(),
        tables.fine_tunes(),
        tables.prompt_cache(),
        tables.floors(),
        tables.kernels(),
        tables.stages(),
    ]
    return "\n".join(filter(None, sections))
