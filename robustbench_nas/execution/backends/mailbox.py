"""Lines between two machines that share a disk."""

from pathlib import Path


class Mailbox:
    """A file that one process appends to and one reads.

    It is opened anew each time, because NFS shows a writer's changes only to those who open after it closed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._position = 0
        path.touch()

    def post(self, line: str) -> None:
        with self._path.open("ab") as file:
            file.write(f"{line}\n".encode())

    def collect(self) -> list[str]:
        """The whole lines that are new since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._position)
            *lines, _unfinished = file.read().split(b"\n")
        self._position += sum(len(line) + 1 for line in lines)
        return [line.decode() for line in lines]
