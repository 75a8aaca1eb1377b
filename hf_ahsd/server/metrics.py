"""What the server tells Prometheus."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from hf_ahsd.engine.engine import Engine
from hf_ahsd.stats import AHSDStats
from hf_ahsd.support.aliases import Json

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_TOTALS = {
    "new_tokens": "Tokens written.",
    "target_passes": "Target passes, counted for each row in them.",
    "bypassed": "Tokens that bypassed verification.",
    "diverged": "Tokens of budget spent.",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: Json = {"namespace": "ahsd", "registry": self.registry}
        waiting = Gauge("queue_waiting", "Choices that wait for a slot or for memory.", **ours)
        waiting.set_function(lambda: engine.waiting)
        running = Gauge("queue_running", "Choices that are being written.", **ours)
        running.set_function(lambda: engine.running)
        self.responses = Counter("responses", "Completion requests.", ["status"], **ours)
        self._first_token = Histogram(
            "time_to_first_token_seconds", "With the wait.", buckets=_SECONDS, **ours
        )
        self._per_pass = Histogram(
            "tokens_per_pass", "Of each choice.", buckets=(1, 1.5, 2, 3, 4, 6, 8, 16), **ours
        )
        self._prompt = Counter("prompt_tokens", "Tokens in prompts.", **ours)
        self._cached = Counter("prefix_cache_hit_tokens", "Those that were not read again.", **ours)
        self._totals = {name: Counter(name, text, **ours) for name, text in _TOTALS.items()}

    def note_first_token(self, arrival: float) -> None:
        self._first_token.observe(time.monotonic() - arrival)

    def record(self, stats: AHSDStats, prompt_tokens: int, cached_tokens: int) -> None:
        self._prompt.inc(prompt_tokens)
        self._cached.inc(cached_tokens)
        self._per_pass.observe(stats.tokens_per_target_pass)
        for name, counter in self._totals.items():
            counter.inc(getattr(stats, name))
