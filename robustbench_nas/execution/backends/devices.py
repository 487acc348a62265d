"""Which device each worker on this machine has."""

from collections.abc import Sequence


class Devices:
    def __init__(self, of_slots: Sequence[str], present: Sequence[str]) -> None:
        self.of_slots, self._sound = list(of_slots), list(present)

    def replace(self, slot: int) -> bool:
        """Give the slot's device up, and take one that no slot has, if there is one."""
        self._sound = [device for device in self._sound if device != self.of_slots[slot]]
        spare = next((device for device in self._sound if device not in self.of_slots), None)
        self.of_slots[slot] = spare or self.of_slots[slot]
        return spare is not None

    def for_helpers(self, slot: int, processes: int, lent: Sequence[int]) -> list[str]:
        """No two processes of a training share a GPU, so there may be fewer than were asked for."""
        if (own := self.of_slots[slot]) == "cpu":
            return [own] * (processes - 1)
        return list(dict.fromkeys([own, *(self.of_slots[other] for other in lent), *self._sound]))[
            1:processes
        ]
