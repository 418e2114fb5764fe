"""A file for parsers that believe the lengths written in it."""

import os
from typing import BinaryIO


class Clamped:
    """Never asks for more than the file holds, since Python sets aside the whole length before it reads."""

    def __init__(self, file: BinaryIO) -> None:
        self.seek, self.tell, self._read = file.seek, file.tell, file.read
        self._size = file.seek(0, os.SEEK_END)
        file.seek(0)

    def read(self, size: int = -1) -> bytes:
        return self._read(min(size, self._size))
