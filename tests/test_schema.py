"""Requests that schemathesis draws from /openapi.json."""

import subprocess
import sys
from pathlib import Path

from conftest import ROOT, serving


def test_no_request_gets_a_server_error_or_an_answer_outside_the_schema(tmp_path):
    with serving(ROOT / "crates/mkml/tests/stored/v1/q4", "--max-model-len=256", "--max-num-seqs=16") as server:
        flags = ["--checks=not_a_server_error,response_schema_conformance", "--max-examples=60", "--seed=1"]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *flags]
        assert subprocess.run(command, cwd=tmp_path).returncode == 0
        assert 'status="200"' in server.get("/metrics") and 'status="5' not in server.get("/metrics")
