"""Ray's queue, its workers and the mailbox, for a dispatcher with no Ray. One node has all the cards."""

import contextlib
from dataclasses import dataclass, field, replace
from itertools import islice
from types import SimpleNamespace

import fakes

from raygpu._core.capacity import Request
from raygpu._core.events import Usage, Use
from raygpu._core.plan import Plan
from raygpu._core.session import Session
from raygpu._core.tasks.calls import MOVE, Arrived, Call, Gone, Queued

TICK_S = 0.1


@dataclass(eq=False)
class Job:
    """A task or actor. It is also the process that has it, from `card` on."""

    seconds: float = 1
    gpus: float = 1
    name: str = "f"
    kind: str = "task"
    used: str = "yes"
    start_s: float = 0.5
    call: Call = None
    card: int = None
    due: float = 0
    state: str = "new"
    arrival: Arrived = None
    check: object = None
    runs: list = field(default_factory=list)
    error: object = None


class Cluster(fakes.Cluster):
    """It is its own decoys too."""

    is_idle, named_limits = False, ()

    def __init__(self, model, allowed, clock):
        super().__init__(allowed, clock)
        self.model, self.decoys, self.held, self.laid = model, self, set(), 0

    def room(self, card):
        taken = sum(each.gpus for each in self.model.placed if each.card == card)
        return 0 if card in self.colleagues or card in self.held else round(1 - taken, 4)

    def is_usable(self, card, request):
        return int(card[1]) in self.usable()

    def is_avoided(self, card):
        return card in self.avoided

    def admit(self, request, copies, wait=True):
        super().admit(request, copies)

    def fits_in_ray(self, request):
        return request.gpus <= len(self.model.cards)

    def is_queued_in_ray(self, request):
        return bool(self.model.queue)

    def are_needed(self, request):
        return len(self.usable()) < len(self.model.cards)

    def free_gpus(self):
        return {"node": self.free_for(None)}

    def free_for(self, request):
        return sum(map(self.room, self.model.cards))

    def lay(self, request):
        self.laid += 1
        self.held = {card for card in self.model.cards if card not in self.usable() and self.room(card)}
        return {("node", str(card)): self.room(card) for card in self.usable()}

    @contextlib.contextmanager
    def inheriting(self, shares):
        self.held |= {int(card[1]) for each in shares for card in each}
        yield

    def lift(self):
        self.held = set()

    def others_wait(self):
        return False

    def own_process(self, node_id, pid):
        pass

    def give_up_claims(self):
        pass

    def expect(self, requests):
        self.expected = requests


class Model(fakes.World):
    """`faults` maps a card to the code that a check meets there."""

    def __init__(self, allowed=(2, 3), cards=4, faults=(), tickets=True, **spec):
        super().__init__(allowed, **spec)
        self.cards, self.faults, self.tickets = range(cards), dict(faults), tickets
        self.cluster = Cluster(self, allowed, self.clock)
        self.session = Session(self.record.report.spec, self.cluster, self.mailbox, self.emit, self.clock)
        self.dispatcher = self.session.begin_calls(self)
        self.jobs, self.queue, self.placed, self.asking, self.checked_on = [], {}, [], {}, set()
        self.decoy_s = 0

    def submit(self, count=1, **fields):
        for job in (jobs := [Job(**fields) for _ in range(count)]):
            job.call = Call(f"key{len(self.jobs)}", job.kind, job.name, Request([{"GPU": job.gpus}]))
            self.jobs.append(job)
            self.post(Queued(job.call, self.tickets))
            if self.tickets:
                self.asking[job.call.key] = job
            else:
                self.queue[job] = None
        return jobs

    def answer(self, token, value=None):
        if (job := self.asking.pop(token, None)) is None:
            return
        if value is None or value == MOVE:
            self.leave(job)
            self.queue[job] = None
        elif isinstance(value, Plan):
            self.run_check(job)
        else:
            self.end(job, "error", value)

    def cancel(self, key):
        job = self.jobs[int(key.removeprefix("key"))]
        self.asking.pop(key, None)
        self.end(job, "cancelled")

    def leave(self, job):
        self.placed = [each for each in self.placed if each is not job]
        self.queue.pop(job, None)

    def end(self, job, state, error=None):
        self.leave(job)
        job.state, job.error = state, error
        self.post(Gone(job.call.key))

    def ask(self, job, **fields):
        token = f"{job.call.key}/{self.clock.now}/{fields}"
        job.state, self.asking[token] = "asking", job
        self.post(Arrived(job.call, token, "node", "3fa9", 1, (str(job.card),), **fields))

    def run_check(self, job):
        self.checked_on.add(job.card)
        launch = SimpleNamespace(plan=Plan(job.gpus, key=job.call.key))
        job.check = self.post(replace(self.check(launch, self.faults.get(job.card), card=job.card), check_s=0))
        if job.check.faults:
            self.ask(job, has_failed=True)
        else:
            job.state, job.due = "running", self.clock.now + job.seconds
            job.runs.append(job.card)

    def tick(self):
        self.clock.now += TICK_S
        self.decoy_s += TICK_S * bool(self.cluster.held)
        for job in [each for each in self.placed if each.due <= self.clock.now]:
            if job.state == "starting":
                self.ask(job)
            elif job.state == "running":
                self.post(Usage(job.check.attempt, (Use(job.used),), "finished"))
                self.end(job, "finished")
        self.place()
        self.session.read()
        self.dispatcher.poll()
        self.place()

    def place(self):
        """Ray hands out the lowest card that has room."""
        for job in list(islice(self.queue, 20)):
            card = next((each for each in self.cards if self.cluster.room(each) >= job.gpus), None)
            if card is not None:
                del self.queue[job]
                job.card, job.state, job.due = card, "starting", self.clock.now + job.start_s
                self.placed.append(job)

    def run(self, seconds=None):
        """For so long, or until every job has ended."""
        deadline = self.clock.now + (seconds or 3000)
        while self.clock.now < deadline and (seconds or self.queue or self.placed or self.asking):
            self.tick()
        assert seconds or self.clock.now < deadline, "some call waits for ever"
        for _ in range(0 if seconds else 40):
            self.tick()
        return self

    def lines(self):
        return [each.text for each in self.events if hasattr(each, "text")]

    def warnings(self):
        return [each.findings[0].code for each in self.events if hasattr(each, "note")]
