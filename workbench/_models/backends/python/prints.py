"""What a model's process prints, line by line."""

import codecs
import io
import os
import select
import threading
from collections.abc import Callable
from typing import IO

LINE_CHARACTERS = 4000
_PIPE_BYTES = 64 << 10


class Prints:
    def __init__(self, pipe: IO[bytes], hear: Callable[[str], None]) -> None:
        os.set_blocking(pipe.fileno(), False)
        self._pipe, self._hear = pipe, hear
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
        self._unfinished = ""
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Until the process and all that it started have ended."""
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while self.catch_up():
            readable.poll()
        with self._lock:
            self._pipe.close()

    def catch_up(self) -> bool:
        """Pass on what has been printed, so that it is logged before what followed it.

        False once there can be no more.
        """
        with self._lock:
            try:
                chunk = b"" if self._pipe.closed else os.read(self._pipe.fileno(), _PIPE_BYTES)
            except BlockingIOError:
                return True
            text = self._unfinished + self._decoder.decode(chunk, final=not chunk)
            *lines, self._unfinished = text.split("\n")
            # A long line is cut at the same places, however it was split on its way here.
            whole = len(self._unfinished) // LINE_CHARACTERS * LINE_CHARACTERS if chunk else None
            lines.append(self._unfinished[:whole])
            self._unfinished = self._unfinished[whole:] if chunk else ""
            for line in map(str.rstrip, lines):
                for start in range(0, len(line), LINE_CHARACTERS):
                    self._hear(line[start : start + LINE_CHARACTERS])
            return bool(chunk)
