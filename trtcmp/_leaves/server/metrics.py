"""The server's metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """What /metrics reports to Prometheus."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "trtcmp_requests", "Requests for images or videos.", ["route", "status"], registry=registry
        )
        self.request_s = Histogram(
            "trtcmp_request_seconds",
            "From arrival to the result, with the wait.",
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self.queued = Gauge("trtcmp_queued_requests", "Accepted, and not yet answered.", registry=registry)
        self.batch_images = Histogram(
            "trtcmp_batch_images", "Images in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=registry
        )
        self.batch_s = Histogram(
            "trtcmp_batch_seconds", "To make a batch.", buckets=_BUCKETS_S, registry=registry
        )
        self.stage_s = Histogram(
            "trtcmp_stage_seconds",
            "In the queue, for a sample; in text_encoding, loop and decoding, for a batch; in file_encoding.",
            ["stage"],
            buckets=_BUCKETS_S,
            registry=registry,
        )

    def observe_stages(self, stages_ms: Mapping[str, float]) -> None:
        """Record the stages of one batch."""
        for stage in stages_ms.keys() & {"text_encoding", "loop", "decoding"}:
            self.stage_s.labels(stage).observe(stages_ms[stage] / 1000)
