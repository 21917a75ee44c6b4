"""`POST /classify`: one image in, and the row that `dnnpipe classify` prints out."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from http import HTTPStatus
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat
from starlette.requests import Request
from starlette.responses import Response

from dnnpipe.infer.postprocess import PredictOptions, resolve_ood_threshold
from dnnpipe.infer.regions import DEFAULT_OVERLAP, MAX_OVERLAP, parse_region_layout
from dnnpipe.infer.sinks.text import create_json_row
from dnnpipe.infer.stdin import STDIN
from dnnpipe.serve.form import MULTIPART_TYPE, Form, parse_form
from dnnpipe.serve.models import DIGEST_HEADER, ServedModel
from dnnpipe.serve.responses import HttpError, create_json_response
from dnnpipe.serve.service import InferenceService
from dnnpipe.serve.tasks import Task, validate_image_format


class ClassifyParameters(BaseModel, frozen=True):
    """The query's parameters, and a form's text fields. The descriptions go into OpenAPI."""

    model: str | None = Field(None, description="The model's name, if several are served.")
    top_k: int = Field(1, ge=1, description="The number of classes in `top`.")
    min_score: float = Field(
        0, ge=0, le=1, description="The confidence threshold, below which the label is `unsure`."
    )
    ood_threshold: FiniteFloat | Literal["off"] | None = Field(
        None, description="The `ood_score` above which the label is `unknown`, or `off`."
    )
    roi: list[str] = Field([], description="A region to classify, as X,Y,W,H. It may be repeated.")
    tile: str | None = Field(None, description="Classify tiles of N or WxH pixels.")
    overlap: float = Field(
        DEFAULT_OVERLAP, ge=0, le=MAX_OVERLAP, description="The fraction by which tiles overlap."
    )
    explain: bool = Field(False, description="Add `heatmap`: a JPEG, as a data URL.")


async def classify_image(service: InferenceService, request: Request) -> Response:
    service.scheduler.validate_capacity(1)
    content_type = request.headers.get("content-type", "")
    is_form = content_type.lower().startswith(MULTIPART_TYPE)

    def parse_body(body: bytes) -> Form:
        # Any other type is ignored, because curl's default is a URL-encoded form.
        return parse_form(content_type, body) if is_form else Form(STDIN, body, [])

    async with service.body_reader.read_body(request, parse_body, is_slow=is_form) as form:
        validate_image_format(form.image, "the file" if is_form else "the body")
        parameters = _parse_parameters([*request.query_params.multi_items(), *form.fields])
        model = service.registry.get_model(parameters.model)
        options = _create_options(parameters, model, service.limits.max_regions)
        task = Task(model, options, form.file_name, form.image)
        [result] = await service.run_tasks(request, [task])

    rows = [create_json_row(p, has_min_score=options.min_score > 0) for p in result.predictions]
    if result.heatmap_jpeg:
        encoded_jpeg = base64.b64encode(result.heatmap_jpeg).decode()
        rows[0]["heatmap"] = f"data:image/jpeg;base64,{encoded_jpeg}"
    return create_json_response(rows if options.regions else rows[0], {DIGEST_HEADER: model.digest})


async def list_models(service: InferenceService, request: Request) -> Response:
    return create_json_response(
        [
            {
                "name": model.name,
                "sha256": model.digest,
                "architecture": model.metadata.architecture,
                "labels": model.metadata.labels,
                "has_heatmaps": model.explain is not None,
                "backend": model.session.runtime.backend,
                "target": model.session.runtime.target,
                "precision": model.session.runtime.precision,
            }
            for model in service.registry.models.values()
        ]
    )


def _parse_parameters(items: Iterable[tuple[str, str]]) -> ClassifyParameters:
    values: dict[str, Any] = {}
    for key, value in items:
        name = key.replace("-", "_")  # As the flags of `classify` are spelled.
        if name not in ClassifyParameters.model_fields:
            raise HttpError(
                HTTPStatus.BAD_REQUEST,
                f"unknown parameter '{key}'; expected {', '.join(ClassifyParameters.model_fields)}",
            )
        if name == "roi":
            values.setdefault(name, []).append(value)
        elif values.setdefault(name, value) != value:
            raise HttpError(HTTPStatus.BAD_REQUEST, f"`{name}` is given twice, with other values")
    return ClassifyParameters.model_validate(values)


def _create_options(
    parameters: ClassifyParameters, model: ServedModel, max_region_count: int
) -> PredictOptions:
    resolve_ood_threshold(model.metadata, parameters.ood_threshold)
    regions = parse_region_layout(parameters.roi or None, parameters.tile, parameters.overlap)
    if parameters.explain and regions:
        raise HttpError(
            HTTPStatus.BAD_REQUEST, "`explain` is for whole images; leave out `roi` and `tile`"
        )
    if parameters.explain and not model.explain:
        raise HttpError(
            HTTPStatus.BAD_REQUEST, f"'{model.name}' has no heat maps: {model.explain_error}"
        )
    return PredictOptions(
        parameters.top_k,
        parameters.min_score,
        explain=model.explain if parameters.explain else None,
        ood_threshold=parameters.ood_threshold,
        regions=regions and replace(regions, max_region_count=max_region_count),
    )
