"""Times interleaved implementations, so that their ratios are stable on a noisy machine."""

import random
import time
from collections.abc import Callable, Mapping

_MAX_SECONDS = 10  # slow calls get fewer rounds, and are less affected by noise


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], *, rounds: int, batch_seconds: float
) -> dict[str, float]:
    """Returns the seconds per call, for calls that block until their result is ready.

    Batches of about `batch_seconds` are interleaved in shuffled order, since each implementation
    slows the next one. The fastest batch of each counts.
    """
    for call in calls.values():
        call()  # compiles
    best = {name: _measure_mean_seconds(call, 1) for name, call in calls.items()}
    order = random.Random(0)
    deadline = time.perf_counter() + _MAX_SECONDS
    for _ in range(rounds):
        if time.perf_counter() > deadline:
            break
        for name, call in order.sample(list(calls.items()), len(calls)):
            call()  # refills the caches that the previous implementation evicted
            repeats = max(1, round(batch_seconds / best[name]))
            best[name] = min(best[name], _measure_mean_seconds(call, repeats))
    return best


def _measure_mean_seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
