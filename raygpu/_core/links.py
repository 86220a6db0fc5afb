"""The search for why an all-reduce fails: between which two members, and with which setting it works. It is pure.

A member is a GPU of one node, or a node of a cluster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raygpu.errors import Finding, listed

WRONG_SUMS = "its sums came out wrong."


class AllReduce(NamedTuple):
    error: str | None = None
    first_s: float | None = None
    """The time to connect and to finish the first collective."""
    gigabytes_a_second: float | None = None
    """The bus bandwidth, as nccl-tests define it."""


class Remedy(NamedTuple):
    variables: Mapping[str, str]
    cause: str

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.variables.items())


Attempt = Callable[[Sequence[Sequence[int]], Mapping[str, str]], Sequence[AllReduce]]
"""Runs an all-reduce in each of these groups of members, side by side, with these variables set."""


@dataclass(frozen=True)
class Links:
    members: Sequence[str]
    all_reduce: AllReduce
    pair: tuple[str, str] | None = None
    remedy: Remedy | None = None
    tried: Sequence[Remedy] = ()
    first_error: str | None = None
    """Of an all-reduce that worked when it was repeated."""

    @property
    def finding(self) -> Finding | None:
        if self.all_reduce.error is None:
            return None
        found = f"an all-reduce between {listed(self.members, 16)} failed: {self.all_reduce.error}"
        if len(self.members) > 2 and (self.pair or self.remedy or self.tried):
            found += " It fails between {} and {} alone.".format(*self.pair) if self.pair else " Each pair works alone."
        if self.remedy:
            fix = f"export {self.remedy} before Ray starts, on every node. {self.remedy.cause}"
            return Finding("broken-link", f"{found} It works with {self.remedy}.", fix)
        fix = "run again with NCCL_DEBUG=INFO and NCCL_DEBUG_FILE=nccl.%p.log, and show the administrator those logs."
        found += f" None of these helps: {listed(self.tried, 12, '; ')}." if self.tried else " A repeat worked."
        return Finding("broken-link", found, fix)


def examine(members: Sequence[str], attempt: Attempt, remedies: Sequence[Remedy], tell: Callable[[str], None]) -> Links:
    """`tell` hears what is being tried, since each hang takes a while."""
    everyone = list(range(len(members)))
    (whole,) = attempt([everyone], {})
    if whole.error is None:
        return Links(members, whole)
    pair = None
    for pairs in _rounds(len(members)) if len(members) > 2 else ():
        tell("looking for the pair")
        if pair := next((p for p, each in zip(pairs, attempt(pairs, {}), strict=True) if each.error), None):
            break
    # It has to fail twice, so that no pair gets the blame, and no setting the credit, for chance or for a cold start.
    if pair and attempt([pair], {})[0].error is None:
        pair = None
    if pair is None and (again := attempt([everyone], {})[0]).error is None:
        return Links(members, whole) if whole.error == WRONG_SUMS else Links(members, again, first_error=whole.error)
    names = (members[pair[0]], members[pair[1]]) if pair else None
    for remedy in remedies:
        tell(f"trying {remedy}")
        if all(attempt([group], remedy.variables)[0].error is None for group in filter(None, [pair, everyone])):
            return Links(members, whole, names, remedy)
    return Links(members, whole, names, tried=remedies)


def _rounds(count: int) -> Iterator[list[tuple[int, int]]]:
    """Every pair once, in rounds in which no member is used twice, as in a round-robin tournament."""
    seats = list(range(count + count % 2))
    for _ in seats[1:]:
        pairs = [(min(a, b), max(a, b)) for a, b in zip(seats[: len(seats) // 2], reversed(seats), strict=False)]
        yield [each for each in pairs if each[1] < count]
        seats.insert(1, seats.pop())
