"""What every endpoint shares: from images to predictions, with metrics and collecting."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from dnnpipe.errors import PictureError
from dnnpipe.serve.body import BodyReader
from dnnpipe.serve.collector import Collector
from dnnpipe.serve.limits import Limits
from dnnpipe.serve.metrics import ServerMetrics
from dnnpipe.serve.models import ModelRegistry
from dnnpipe.serve.scheduler import Scheduler
from dnnpipe.serve.tasks import Task, TaskResult


@dataclass(frozen=True)
class InferenceService:
    registry: ModelRegistry
    scheduler: Scheduler
    body_reader: BodyReader
    limits: Limits
    metrics: ServerMetrics
    collector: Collector | None

    async def run_tasks(self, request: Request, tasks: Sequence[Task]) -> list[TaskResult]:
        """The request's body must have been read. If the client leaves, its tasks are dropped."""

        def cancel_tasks(_: object = None) -> None:
            if sum(task.future.cancel() for task in tasks):
                self.scheduler.discard_cancelled()

        self.scheduler.submit(tasks)
        disconnection = asyncio.ensure_future(request.receive())
        disconnection.add_done_callback(cancel_tasks)
        results = []
        try:
            for task in tasks:
                results.append(await asyncio.wrap_future(task.future))
        except PictureError as error:
            cause = f"{task.name}: {error}" if len(tasks) > 1 else str(error)
            raise PictureError(cause) from None
        except asyncio.CancelledError:
            if disconnection.done():
                raise ClientDisconnect from None
            raise
        finally:
            disconnection.cancel()  # Which cancels the tasks that are left after a failure.
        for task, result in zip(tasks, results, strict=True):
            self._record_result(task, result)
        return results

    def _record_result(self, task: Task, result: TaskResult) -> None:
        regions = task.options.regions
        has_expected_rate = task.options.ood_threshold is None and not (
            regions and regions.tile_size
        )
        for prediction in result.predictions:
            self.metrics.count_prediction(task.model.name, prediction)
            if has_expected_rate:
                task.model.drift_monitor.add(is_rejected=prediction.ood)
        if self.collector:
            self.collector.add(task, result.predictions)
