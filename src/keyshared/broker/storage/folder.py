"""The data folder: its lock, and the reserve that lets acks be saved on a full disk."""

import contextlib
import fcntl
import os
from pathlib import Path

RESERVE_SIZE = 16 * 2**20  # Room for the largest commit, and for a checkpoint of the log.


class StorageError(Exception):
    """The data cannot be used. The text is one line for the operator."""


class DataFolder:
    def __init__(self, path: Path) -> None:
        self.database = path / "broker.db"
        self._reserve = path / "broker.reserve"
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            cause = "it is not a folder" if path.is_file() else error.strerror
            raise StorageError(f"cannot keep data in {path}: {cause}") from error
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.close()
            raise StorageError(f"{path} is in use by another broker") from None
        self._reserve_size = RESERVE_SIZE

    def sync(self) -> None:
        """Make the names of a new folder and its files outlast a power cut."""
        os.fsync(self._descriptor)
        with contextlib.suppress(PermissionError):
            parent = os.open("..", os.O_RDONLY, dir_fd=self._descriptor)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)

    def size_reserve(self) -> None:
        """At the start, take the largest reserve that there is room for."""
        while self._reserve_size and not self.take_reserve():
            self._reserve_size //= 2

    def take_reserve(self) -> bool:
        try:
            with self._reserve.open("ab") as file:
                if self._reserve_size and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, self._reserve_size)
                else:
                    file.write(bytes(max(0, self._reserve_size - file.tell())))
        except OSError:
            self.give_up_reserve()
            return False
        return True

    def give_up_reserve(self) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()

    def close(self) -> None:
        os.close(self._descriptor)
