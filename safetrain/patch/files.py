"""The source files that a patch touches: read once, shown as a diff, and replaced safely."""

import difflib
import io
import os
import shutil
import tempfile
import time
import tokenize
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import InputError
from ..findings.edits import Edit, Edited
from ..findings.source import Source


def shown(file: str) -> str:
    return str(Path(file).relative_to(Path.cwd())) if Path(file).is_relative_to(Path.cwd()) else file


class Files:
    """Files are known by their real paths, so a link stays a link and its target is what changes."""

    def __init__(self) -> None:
        self._started = time.time()
        self._bytes: dict[str, bytes] = {}
        self._encodings: dict[str, str] = {}
        self._sources: dict[str, Source] = {}

    def read(self, file: str) -> Source | None:
        """None for code that has no file."""
        path = Path(file).resolve()
        file = str(path)
        if file not in self._sources and path.is_file():
            if self._started < path.stat().st_mtime <= time.time():
                raise InputError(f"{shown(file)} changed while the program ran; nothing was written")
            content = self._bytes[file] = path.read_bytes()
            self._encodings[file] = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
            self._sources[file] = Source(file, content.decode(self._encodings[file]))
        return self._sources.get(file)

    def edited(self, edits: Iterable[Edit]) -> dict[str, Edited]:
        edits = list(edits)
        return {file: Edited(self._sources[file], edits) for file in sorted({edit.file for edit in edits})}

    def encode(self, source: Source) -> bytes:
        return source.text.encode(self._encodings[source.file])

    def diff(self, source: Source) -> bytes:
        name = shown(source.file)
        names = (name, name) if Path(name).is_absolute() else (f"a/{name}", f"b/{name}")
        old, new = (io.BytesIO(content).readlines() for content in (self._bytes[source.file], self.encode(source)))
        # The tab tells `patch` where a name with spaces ends.
        before, after = (os.fsencode(label + "\t" * (" " in label)) for label in names)
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, before, after)
        return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)

    def write(self, sources: Mapping[str, Source]) -> None:
        """Every new file is complete on disk, and every old one is checked, before the first is replaced."""
        drafts: dict[str, Path] = {}
        try:
            for file, source in sources.items():
                handle, name = tempfile.mkstemp(dir=Path(file).parent, prefix=f".{Path(file).name}.")
                drafts[file] = Path(name)
                with os.fdopen(handle, "wb") as draft:
                    draft.write(self.encode(source))
                    draft.flush()
                    os.fsync(handle)
                if os.geteuid() == 0:  # as in a container, on the user's mounted files
                    os.chown(name, Path(file).stat().st_uid, Path(file).stat().st_gid)
                shutil.copymode(file, name)
            for file in sources:
                if Path(file).read_bytes() != self._bytes[file]:
                    raise InputError(f"{shown(file)} changed while the program ran; nothing was written")
            for file, path in drafts.items():
                path.replace(file)
        except OSError as error:
            raise InputError(f"cannot write {shown(file)}: {error.strerror}") from error
        finally:
            for path in drafts.values():
                path.unlink(missing_ok=True)
