"""Downloads over TLS, from the stand-in of benches/hub_download.py. crates/mkml/tests/it/hub.rs has the protocol."""

import importlib

from conftest import BINARY, ROOT


def test_a_shard_comes_on_sixteen_connections_at_once_even_with_one_thread(checkpoint, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    bench = importlib.import_module("hub_download")
    hub = bench.stand_in(checkpoint / "tokenizer.json", 20 << 20, 1e9)
    hub.awaited_transfers = 16
    with bench.serving(hub, tmp_path) as certificate:
        bench.download_with_mkml(BINARY, hub, certificate, tmp_path)
    assert hub.most_transfers == 16 and hub.protocols <= {"http/1.1", None}
