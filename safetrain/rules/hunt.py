"""Finding the line behind a write that no torch operator made, by comparing the tensor after every line."""

import sys
from types import FrameType
from typing import Any
from weakref import ReferenceType, ref

from .internals import never_compiled
from .records import Record, Write, same_values
from .sites import BLAMABLE, capture


class Hunt:
    def __init__(self) -> None:
        self._records: list[ReferenceType[Record]] = []
        self._running_line = capture()
        self._tracer = self._trace

    def follow(self, record: Record) -> None:
        if sys.gettrace() not in (None, self._tracer):  # a debugger or coverage has the slot
            return
        self._records.append(ref(record))
        self._running_line = capture(with_modules=True)
        sys.settrace(self._tracer)
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if BLAMABLE[frame.f_code.co_filename]:
                frame.f_trace = self._tracer
            frame = frame.f_back

    def stop(self) -> None:
        self._records.clear()
        if sys.gettrace() is self._tracer:
            sys.settrace(None)

    @never_compiled
    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not BLAMABLE[frame.f_code.co_filename]:
            return None
        live = [record for reference in self._records if (record := reference()) is not None]
        for record in live:
            assert record.tensor is not None and record.copy is not None
            current = record.tensor if record.original is None else record.original
            if not (record.write or record.update or same_values(current, record.copy)):
                record.write = Write(self._running_line, None)
        self._records = [ref(record) for record in live if not (record.write or record.update or record.read)]
        if not self._records:
            self.stop()
            return None
        self._running_line = capture(True, frame.f_back if event == "return" else frame)
        return self._tracer
