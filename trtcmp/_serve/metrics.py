"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("trtcmp_requests", "Requests for images.", ["route", "status"], registry=own)
        self.request_s = Histogram(
            "trtcmp_request_seconds", "From arrival to images, with the wait.", buckets=_SECONDS, registry=own
        )
        self.queued = Gauge("trtcmp_queued_requests", "Accepted, and not yet answered.", registry=own)
        self.batch_images = Histogram(
            "trtcmp_batch_images", "Images in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=own
        )
        self.batch_s = Histogram("trtcmp_batch_seconds", "To make a batch.", buckets=_SECONDS, registry=own)
