"""The Prometheus metrics. docs/serve.md explains each one."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from dnnpipe.infer.prediction import Prediction

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """No label's value comes from a client, so the number of series is bounded."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_seconds = Histogram(
            "dnnpipe_request_duration_seconds",
            "From a request's headers to its response.",
            ["route", "status"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.queue_depth = Gauge(
            "dnnpipe_queue_depth", "Images that wait for a worker.", registry=registry
        )
        self.batch_size = Histogram(
            "dnnpipe_batch_size",
            "Images that a worker took at once.",
            buckets=_BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self.predictions = Counter(
            "dnnpipe_predictions",
            "Images and regions, by whether they were accepted, unknown or unsure.",
            ["model", "outcome"],
            registry=registry,
        )
        self.labels = Counter(
            "dnnpipe_labels", "Accepted labels.", ["model", "label"], registry=registry
        )
        self.swaps = Counter(
            "dnnpipe_model_swaps",
            "Changes of a model's file, by whether it was loaded or refused.",
            ["model", "result"],
            registry=registry,
        )
        self.collected = Counter(
            "dnnpipe_collected",
            "Images worth labeling, by whether they were stored, duplicates or dropped.",
            ["result"],
            registry=registry,
        )

    def count_prediction(self, model_name: str, prediction: Prediction) -> None:
        outcome = "unknown" if prediction.ood else "unsure" if prediction.unsure else "accepted"
        self.predictions.labels(model_name, outcome).inc()
        for label in prediction.labels:
            self.labels.labels(model_name, label).inc()
