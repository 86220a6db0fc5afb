"""The one recovery policy: after a failed check, what is avoided, and does the run go on? It is pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from raygpu._core.capacity import CardKey
from raygpu._core.events import Check, Fault
from raygpu.errors import Finding, Scope

FitsWithout = Callable[[Collection[CardKey], Collection[str]], bool]
"""Whether the request would still fit without these cards and nodes."""

# Failures in a row that condemn a card. One that has worked gets more, or random faults would thin out a long sweep.
_STRIKES = {False: 3, True: 5}
_MOST_STRIKES = 10  # a card that fails one start in five does that once in ten million tries
_SLOW = ("low-memory", "check-timeout")  # too costly to retry that often
_LOW_MEMORY_STRIKES = {False: 1, True: 2}  # each has already cost memory_wait_s
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.5, 30.0


@dataclass(frozen=True)
class Avoided:
    """The cards and nodes that a run stays off after their failures."""

    cards: frozenset[CardKey] = frozenset()
    nodes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Blame:
    finding: Finding
    node: str
    cards: tuple[CardKey, ...] = ()
    sure: bool = True
    start: float = 0
    end: float = 0
    """When the check ran, by its node's clock."""


@dataclass(frozen=True)
class Decision:
    retry: bool
    delay_s: float = 0
    cards: frozenset[CardKey] = frozenset()
    nodes: frozenset[str] = frozenset()
    """`cards` and `nodes` are to be avoided from now on."""
    causes: tuple[Finding, ...] = ()
    """Why they are."""
    is_last_resort: bool = False
    """A card has failed often enough to be avoided, but the run cannot do without it."""


class Policy:
    """A *unit* is what has a budget of retries: a trial, or a group of workers that start together.

    Each failed check spends one of the unit's retries. But once any GPU has passed a check in the run, failures that
    belong to a particular GPU count against that GPU alone, which is avoided after too many in a row.

    With `exhaustive`, a unit that runs out of retries moves on to untried cards as long as none has worked,
    because `fallback="cpu"` may apply only once every card has failed.
    """

    def __init__(self, max_retries: int, *, exhaustive: bool = False) -> None:
        self._max_retries = max_retries
        self._exhaustive = exhaustive
        self._streaks: Counter[CardKey] = Counter()
        self._struck_at: dict[CardKey, float] = {}
        self._passes: Counter[CardKey] = Counter()
        self._comebacks: Counter[CardKey] = Counter()
        self._failures: dict[Hashable, list[bool]] = {}
        """For each of a unit's failed checks, whether particular GPUs were to blame."""
        self._tries: Counter[Hashable] = Counter()
        self.isolate = False
        """Whether the next checks should try each card by itself."""

    @property
    def any_worked(self) -> bool:
        return bool(self._passes)

    @property
    def cards_that_worked(self) -> set[CardKey]:
        return set(self._passes)

    def retries(self, unit: Hashable) -> int:
        return self._tries[unit]

    def judge(self, unit: Hashable, checks: Sequence[Check], fits_without: FitsWithout) -> Decision | None:
        """None if the unit's workers may start. Pass the checks through `exonerated` first."""
        blames = [_blame(check, fault) for check in checks for fault in check.faults]
        if not any(blame.finding.code == "forbidden-device" for blame in blames):
            passed = {(check.node_id, each.ray_id) for check in checks if not check.faults for each in check.devices}
            self.worked(passed - {card for blame in blames for card in blame.cards})
        if not blames:
            self.started(unit)
            return None
        return (
            Decision(retry=False)
            if any(check.in_driver for check in checks)
            else self.failed(unit, blames, fits_without)
        )

    def worked(self, cards: Iterable[CardKey]) -> None:
        for card in cards:
            self._passes[card] += 1
            self._comebacks[card] += self._streaks.pop(card, 0)

    def started(self, unit: Hashable) -> None:
        self.refund(unit)
        self._tries.pop(unit, None)
        self.isolate = False

    def refund(self, unit: Hashable) -> None:
        """Give a unit all its retries back."""
        self._failures.pop(unit, None)

    def failed(self, unit: Hashable, blames: Sequence[Blame], fits_without: FitsWithout) -> Decision:
        self._tries[unit] += 1
        self.isolate |= any(not blame.sure for blame in blames)
        blamed = frozenset(card for blame in blames for card in blame.cards)
        if any(_is_final(blame.finding) for blame in blames):
            return Decision(retry=False)

        nodes = frozenset(blame.node for blame in blames if blame.finding.scope is Scope.NODE)
        cards = {card for b in blames if b.finding.scope is Scope.CARD and b.sure for card in b.cards}
        # A check that ended before it knew its cards hung or crashed in NVML, which serves the whole node.
        mute = {blame.node for blame in blames if not blame.cards}
        if mute and fits_without(cards, nodes | mute):
            nodes |= mute
        transient = [b for b in blames if b.node not in nodes and not (b.finding.scope is Scope.CARD and b.sure)]
        spent = last_resort = False
        if transient:
            suspects = [blame for blame in transient if blame.finding.code != "forbidden-device"]
            self._strike(suspects)
            struck = {card for b in suspects if b.sure for card in b.cards if self._is_struck_out(card, b.finding)}
            last_resort = bool(struck) and not fits_without(cards | struck, nodes)
            if not last_resort:
                cards |= struck
            blames_gpus = len(suspects) == len(transient) and all(blame.sure and blame.cards for blame in transient)
            self._failures.setdefault(unit, []).append(blames_gpus)
            spent = self._spent(unit) > self._max_retries or (last_resort and self._is_hopeless(struck, suspects))

        if spent or not self._max_retries:
            if not (self._exhaustive and not self.any_worked and blamed):
                return Decision(False, cards=blamed, nodes=nodes)
            cards |= blamed
        causes = tuple(blame.finding for blame in blames if blame.node in nodes or cards.intersection(blame.cards))
        if (cards or nodes) and not fits_without(cards, nodes):
            return Decision(False, cards=blamed, nodes=nodes, causes=causes)
        streak = max((self._streaks[card] for card in blamed - cards), default=0)
        delay_s = min(_FIRST_DELAY_S * 2 ** min(streak - 1, 10), _LONGEST_DELAY_S) if streak else 0
        return Decision(True, delay_s, frozenset(cards), nodes, causes, last_resort)

    def _strike(self, suspects: Sequence[Blame]) -> None:
        """Workers that share a card meet one fault together, and that is one strike."""
        for card, blame in {card: each for each in suspects for card in each.cards}.items():
            if card not in self._streaks or blame.start >= self._struck_at[card]:
                self._streaks[card] += 1
                self._struck_at[card] = blame.end

    def _strikes_allowed(self, card: CardKey, finding: Finding) -> int:
        if card not in self._passes:
            return min((_LOW_MEMORY_STRIKES if finding.code == "low-memory" else _STRIKES)[False], self._max_retries)
        if finding.code in _SLOW:
            return (_LOW_MEMORY_STRIKES if finding.code == "low-memory" else _STRIKES)[True]
        # Each failure that a card has come back from shows that it is flaky rather than dead.
        return min(_STRIKES[True] + self._comebacks[card], _MOST_STRIKES)

    def _is_struck_out(self, card: CardKey, finding: Finding) -> bool:
        return self._streaks[card] >= self._strikes_allowed(card, finding)

    def _is_hopeless(self, struck: Collection[CardKey], suspects: Sequence[Blame]) -> bool:
        """For cards that the run cannot do without: have they had all their chances?"""

        def is_hopeless(card: CardKey, finding: Finding) -> bool:
            if finding.code == "low-memory" and card not in self._passes:
                return True
            one_more = 0 if finding.code in _SLOW else self._strikes_allowed(card, finding)
            return self._streaks[card] > max(self._max_retries, one_more)

        return any(is_hopeless(card, blame.finding) for blame in suspects for card in blame.cards if card in struck)

    def _spent(self, unit: Hashable) -> int:
        return sum(not (blames_gpus and self.any_worked) for blames_gpus in self._failures[unit])


def exonerated(checks: Sequence[Check]) -> list[Check]:
    """Clear the workers whose CUDA failed to start only because it could see a neighbour's bad card."""
    guilty = {check.node_id for check in checks for fault in check.faults if fault.sure}
    return [replace(c, faults=tuple(f for f in c.faults if f.sure)) if c.node_id in guilty else c for c in checks]


def _blame(check: Check, fault: Fault) -> Blame:
    cards = tuple((check.node_id, ray_id) for ray_id in fault.ray_ids)
    return Blame(fault.finding, check.node_id, cards, fault.sure, check.start, check.start + (check.check_s or 0))


def _is_final(finding: Finding) -> bool:
    """A forbidden card is the one misplacement that a race can cause, and so a retry can mend."""
    return finding.scope in (Scope.REQUEST, Scope.PLACEMENT) and finding.code != "forbidden-device"
