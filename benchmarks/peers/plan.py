"""What the command line asks of the sections."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from benchmarks import page
from benchmarks.peers.measure import SIZES, WORKS, Work

T = TypeVar("T")


class Plan(NamedTuple):
    is_quick: bool
    sizes: Sequence[str]

    @property
    def works(self) -> list[Work]:
        return [work for work in WORKS if work[1] in self.sizes]

    @property
    def is_whole(self) -> bool:
        return not self.is_quick and len(self.sizes) == len(SIZES)

    def either(self, full: T, quick: T) -> T:
        return quick if self.is_quick else full

    def publish(
        self,
        name: str,
        text: str,
        targets: Iterable[page.Target] = (),
        *,
        shows_misses: bool = False,
    ) -> bool:
        """True if no target is missed. Only a whole run is written to the docs."""
        if self.is_whole:
            return page.write_section(name, text, targets, shows_misses=shows_misses)
        return not page.show(text, targets)
