"""One fault, and its JSON form."""

import linecache
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from .codes import HEADLINES

_IGNORE_COMMENT = re.compile(r"#\s*safetrain:\s*ignore\[([\w\s,]+)\]")


@dataclass(frozen=True)
class Site:
    """A place in the user's or a library's source. `span` is (last line, first column, end column), in UTF-8 bytes."""

    file: str
    line: int
    span: tuple[int, int, int] | None = None
    module: str | None = None
    module_type: str | None = None
    called_from: "Site | None" = None
    """The user's own line, if this one is in an installed package or only builds the module."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def silences(self, code: str) -> bool:
        lines = range(self.line, (self.span[0] if self.span else self.line) + 1)
        comments = (_IGNORE_COMMENT.search(linecache.getline(self.file, line)) for line in lines)
        if any(match and code in re.split(r"[\s,]+", match[1]) for match in comments):
            return True
        return self.called_from is not None and self.called_from.silences(code)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Site":
        caller = data["called_from"] and cls.from_json(data["called_from"])
        return cls(**{**data, "span": data["span"] and tuple(data["span"]), "called_from": caller})


@dataclass
class Finding:
    code: str
    culprit: Site
    """The line to change."""
    label: str
    """What that line does."""
    help: str
    repaired: bool = False
    related: list[tuple[Site, str]] = field(default_factory=list)
    """The other lines that take part, each with what it does."""
    notes: list[str] = field(default_factory=list)
    saved_by: Site | None = None
    shape: list[int] | None = None
    dtype: str | None = None
    writes: int | None = None
    culprit_known: bool = True
    """False while only the line that saved the tensor is known; `culprit` then repeats it."""
    ranks: list[int] = field(default_factory=list)

    @property
    def message(self) -> str:
        return HEADLINES[self.code]

    @property
    def cause(self) -> tuple[str, str, int]:
        return self.code, self.culprit.file, self.culprit.line

    def to_json(self) -> dict[str, Any]:
        related = [{"site": asdict(site), "label": label} for site, label in self.related]
        return {"message": self.message, **asdict(self), "related": related}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Finding":
        fields = {key: value for key, value in data.items() if key != "message"}
        fields["culprit"] = Site.from_json(data["culprit"])
        fields["saved_by"] = data["saved_by"] and Site.from_json(data["saved_by"])
        fields["related"] = [(Site.from_json(item["site"]), item["label"]) for item in data["related"]]
        return cls(**fields)
