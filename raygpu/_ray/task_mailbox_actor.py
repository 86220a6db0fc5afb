"""The mailbox's own process. It is sent by value and holds only plain values, so that it needs no raygpu."""

from __future__ import annotations

from typing import Any


def actor_class() -> type:
    import asyncio
    import contextlib
    import itertools
    import time
    from collections import defaultdict

    import ray

    tick_s, orphan_s, objects_a_tick, actors_a_tick = 0.02, 5.0, 1000, 16

    class RayGpuTaskMailbox:
        def __init__(self) -> None:
            self.messages: list[tuple[float, Any]] = []
            self.has_new_verdict = asyncio.Event()
            self.answers: dict[str, asyncio.Future[Any]] = defaultdict(asyncio.Future)
            self.unanswered: set[str] = set()
            self.arguments: dict[str, tuple[list[Any], bytes]] = {}
            self.results: dict[str, Any] = {}
            self.actors: dict[str, str] = {}
            self.standing_answer: list[Any] = []
            self.is_restarted = ray._private.state.actors(ray.get_runtime_context().get_actor_id())["NumRestarts"]
            self.watching: Any = None

        async def post(self, message: Any) -> None:
            if not self.standing_answer:
                self.messages.append((time.time(), message))
                self.has_new_verdict.set()

        async def drain(self, wait_s: float) -> list[tuple[float, Any]]:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.has_new_verdict.wait(), wait_s)
            messages, self.messages = self.messages, []
            self.has_new_verdict.clear()
            return messages

        async def ask(self, token: str, message: bytes | None, *earlier_ticket: object) -> Any:
            if self.standing_answer:
                return self.standing_answer[0]
            answer = self.answers[token]
            if message:
                await self.post(message)
            elif self.is_restarted:  # the messages of this ticket's call may have been lost
                await asyncio.wait([answer], timeout=orphan_s)
                if token not in self.unanswered:
                    await self.answer(token, None)
            try:
                return await answer
            finally:
                self.answers.pop(token, None)

        async def answer(self, token: str, value: Any) -> None:
            self.unanswered.discard(token)
            if not self.answers[token].done():
                self.answers[token].set_result(value)

        async def answer_all(self, value: Any) -> None:
            self.standing_answer = [value]
            for token in list(self.answers):
                await self.answer(token, value)

        async def follow(
            self,
            key: str,
            queued: bytes | None,
            arguments: list[Any],
            end: list[Any],
            has_ticket: bool,
            *earlier: object,
        ) -> None:
            """`end` holds a task's result or an actor's id."""
            self.watching = self.watching or asyncio.ensure_future(self.watch())
            if has_ticket:
                self.unanswered.add(key)
            for each in end:
                (self.actors if isinstance(each, str) else self.results)[key] = each
            if queued and arguments:
                self.arguments[key] = arguments, queued
            elif queued:
                await self.post(queued)

        async def cancel(self, key: str) -> None:
            if key in self.results:
                ray.cancel(self.results[key])

        async def gone(self, key: str) -> None:
            for each in self.arguments, self.results, self.actors:
                each.pop(key, None)
            if key in self.unanswered:  # later tickets wait behind this one
                await self.answer(key, None)
            await self.post(key)

        async def watch(self) -> None:
            while True:
                start = time.monotonic()
                with contextlib.suppress(Exception):
                    await self.watch_objects()
                    await self.watch_actors()
                await asyncio.sleep(max(tick_s if self.arguments else 10 * tick_s, 10 * (time.monotonic() - start)))

        def next_of(self, watched: dict[str, Any], count: int) -> dict[str, Any]:
            """Each gets its turn, however many there are."""
            batch = {key: watched.pop(key) for key in list(itertools.islice(watched, count))}
            watched.update(batch)
            return batch

        async def watch_objects(self) -> None:
            results, arguments = (
                self.next_of(self.results, objects_a_tick),
                self.next_of(self.arguments, objects_a_tick),
            )
            refs = list({*results.values(), *(ref for refs, _ in arguments.values() for ref in refs)})
            ready = set(ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0]) if refs else set()
            for key, (refs, queued) in arguments.items():
                if ready.issuperset(refs):
                    del self.arguments[key]
                    await self.post(queued)
            for key in (key for key, result in results.items() if result in ready):
                await self.gone(key)

        async def watch_actors(self) -> None:
            for key, actor_id in self.next_of(self.actors, actors_a_tick).items():
                if ray._private.state.actors(actor_id).get("State") == "DEAD":
                    await self.gone(key)

    return RayGpuTaskMailbox
