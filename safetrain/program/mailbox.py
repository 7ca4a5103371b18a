"""How the launcher and the program's processes talk: a folder, named in the environment. Imports no torch."""

import hashlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

VARIABLE = "SAFETRAIN_MAILBOX"


@dataclass
class Orders:
    diagnose: bool
    """True for `check`: audit every step, and go on after a fault."""
    ignore: list[str] = field(default_factory=list)
    steps: int | None = None
    record: bool = False
    """True for `fix`: seed every generator, and post the values that two runs are compared by."""
    overlay: dict[str, str] = field(default_factory=dict)
    """Real paths of source files, each with the file whose content is executed in its place."""


class Mailbox:
    """Each process appends to a file of its own at once, so nothing is lost however that process ends."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def write_orders(self, orders: Orders) -> None:
        (self.folder / "orders.json").write_text(json.dumps(asdict(orders)))

    def read_orders(self) -> Orders:
        return Orders(**json.loads((self.folder / "orders.json").read_text()))

    def post(self, kind: str, content: Any = None) -> None:
        with (self.folder / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(json.dumps([time.time(), kind, content]) + "\n")

    def collect(self, kind: str) -> list[Any]:
        """What all processes posted under `kind`, oldest first."""
        lines = (line for file in self.folder.glob("*.jsonl") for line in file.read_text().splitlines(keepends=True))
        posts = [json.loads(line) for line in lines if line.endswith("\n")]
        return [content for _, posted, content in sorted(posts, key=lambda post: post[0]) if posted == kind]

    def is_first(self, *key: Any) -> bool:
        """True in only one of the processes that ask with this key."""
        name = "first-" + hashlib.sha256(repr(key).encode()).hexdigest()
        try:
            (self.folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def own_mailbox() -> Mailbox | None:
    """The one that this process was started with, unless its launcher has gone."""
    folder = os.environ.get(VARIABLE)
    return Mailbox(folder) if folder and Path(folder).is_dir() else None
