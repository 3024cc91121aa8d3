"""What /metrics reports. No label holds anything that a client chose."""

import time
from collections.abc import Collection
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pentode.server.calls import Call

_SECONDS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300


class Metrics:
    def __init__(self, calls: Collection[Call]) -> None:
        """`calls` are those that are open at any time."""
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        waiting = Gauge("pentode_requests_waiting", "Requests that the engine has not started.", registry=own)
        running = Gauge("pentode_requests_running", "Requests that the engine has started.", registry=own)
        waiting.set_function(lambda: sum(not call.is_running for call in calls))
        running.set_function(lambda: sum(call.is_running for call in calls))
        self.prompt_tokens = Counter("pentode_prompt_tokens", "Tokens of the inputs.", registry=own)
        self.generated_tokens = Counter("pentode_generated_tokens", "Tokens of the answers.", registry=own)
        requests = Counter(
            "pentode_requests", "Requests that have ended; 499 if the client left.", ["route", "status"], registry=own
        )
        self._first_token = Histogram(
            "pentode_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=own
        )
        latency = Histogram(
            "pentode_request_duration_seconds", "Of requests that succeed.", ["route"], buckets=_SECONDS, registry=own
        )
        self._requests, self._latency = cache(requests.labels), cache(latency.labels)

    def record(self, call: Call, route: str, status: int) -> None:
        self._requests(route, status).inc()
        if status == 200:
            self._latency(route).observe(time.monotonic() - call.start)
        if call.requests and (first := call.requests[0].first_token_time):
            self._first_token.observe(first - call.start)
