"""What the stages of scripts/gpu-report have left, kept in one archive from part to part."""

import json
import re
import tarfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FINISHED = "finished"
ARCHIVE = "results.tar.gz"
INDEX = "index.json"


@dataclass(frozen=True)
class Verdict:
    status: str
    seconds: float | None = None
    is_fault: bool = False


class Results:
    def __init__(self, out: Path, folder: Path, identity: str) -> None:
        """Takes over the archive in `out`, if its figures are of the same binary, card and settings."""
        self.out = out
        self.folder = folder
        self.identity = identity
        self.verdicts: dict[str, Verdict] = {}
        out.mkdir(parents=True, exist_ok=True)
        folder.mkdir()
        if not (out / ARCHIVE).exists():
            return
        with tarfile.open(out / ARCHIVE) as archive:
            files = {Path(member.name).name: file.read() for member in archive if (file := archive.extractfile(member))}
        index = json.loads(files[INDEX])
        if index["identity"] == identity:
            self.verdicts = {name: Verdict(**verdict) for name, verdict in index["verdicts"].items()}
            for name, content in files.items():
                (folder / name).write_bytes(content)

    def path(self, stage: str, kind: str) -> Path:
        return self.folder / f"{stage}.{kind}"

    def forget(self, stage: str) -> None:
        self.verdicts.pop(stage, None)
        for path in self.folder.glob(f"{stage}.*"):
            path.unlink()

    def has_finished(self, stage: str) -> bool:
        return stage in self.verdicts and self.verdicts[stage].status == FINISHED

    def text(self, stage: str, kind: str) -> str:
        path = self.path(stage, kind)
        return path.read_text(errors="replace") if path.exists() else ""

    def figures(self, stage: str) -> dict[str, Any]:
        """A stage's JSON, from its file or its standard output. A stage that failed may have left some, or none."""
        try:
            return dict(json.loads(self.text(stage, "json") or self.text(stage, "out")))
        except ValueError:
            return {}

    def logged(self, pattern: str) -> list[str]:
        """Each different match in any stage's log, in order."""
        return list(
            dict.fromkeys(found for stage in self.verdicts for found in re.findall(pattern, self.text(stage, "log")))
        )

    def save(self, report: str) -> None:
        verdicts = {name: asdict(verdict) for name, verdict in self.verdicts.items()}
        (self.folder / INDEX).write_text(json.dumps({"identity": self.identity, "verdicts": verdicts}, indent=2))
        (self.out / "report.md").write_text(report)
        partial = self.out / f"{ARCHIVE}.partial"
        with tarfile.open(partial, "w:gz") as archive:
            archive.add(self.folder, "results")
        partial.replace(self.out / ARCHIVE)
