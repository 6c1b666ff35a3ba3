"""The dashboard and the alerts, against promtool and a running server."""

import json
import re
import subprocess

import yaml
from conftest import ROOT, serving
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from services import program

FOLDER = ROOT / "deploy/monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANELS = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_fires_when_it_should_and_the_manual_says_what_to_do():
    promtool("test", "rules", FOLDER / "alerts_test.yaml")
    for text in (FOLDER / "alerts_test.yaml").read_text(), (ROOT / "docs/monitoring.md").read_text():
        assert set(re.findall(r"Mkml[A-Z]\w+", text)) == {rule["alert"] for rule in RULES}


def test_every_panels_query_is_valid(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in PANELS]
    rules = [{"record": f"panel{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "panels.yaml")


def test_every_query_names_only_metrics_and_labels_that_a_server_exports(tmp_path):
    fine_tunes = ["--lora-modules=one=random:2", f"--battle-log={tmp_path}/"]
    with serving(ROOT / "models/tiny", "--random-weights", *fine_tunes) as server:
        body = {"bot_name": "A", "user_name": "B", "generation_params": {"max_output_tokens": 2}}
        server.post("/vote", battle_id=server.post("/battle", **body)["battle_id"], winner=0)
        server.post("/chat", model="one", **body)
        families = list(text_string_to_metric_families(server.get("/metrics")))
    samples = [sample for family in families for sample in family.samples]
    variables = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    for query in [*PANELS, *variables, *(rule["expr"] for rule in RULES)]:
        selectors = re.findall(r"\b((?:mkml_|vllm:)\w+)(?:\{(.*?)\})?", query)
        assert selectors, query
        labels = {"job", "instance"}
        for name, matchers in selectors:
            exact = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            series = [sample for sample in samples if sample.name == name and exact.items() <= sample.labels.items()]
            assert series, f"{name} with {exact} is not exported"
            labels.update(*(sample.labels for sample in series))
        named = re.findall(r"(\w+)=~", query) + re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(named) <= labels, query
