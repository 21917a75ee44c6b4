"""The manual's links resolve, its commands parse, its examples run and its reference is current."""

import ast
import inspect
import logging
import re
import shlex
import shutil
import sys
import typing
from dataclasses import dataclass, fields
from functools import cached_property
from types import SimpleNamespace

import onnx.parser
import onnx_ir as ir
import pytest
from typer.main import get_command

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.infer.backends.registry import BACKENDS
from dnnpipe.infer.backends.targets import BACKEND_TARGETS, BackendTarget
from docs.generate_reference import DOCS_DIRECTORY, PAGE_RENDERERS, parse_entries, split_docstring
from tests.helpers import COLORS, ROOT, create_color_image, create_scene, write_classes, write_file

PAGES = [ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
# The Python blocks of these pages are signatures and fragments, not programs.
PAGES_WITHOUT_EXAMPLES = {*PAGE_RENDERERS, "architecture.md", "extending.md"}
PUBLIC_MEMBERS = {name: getattr(dnnpipe, name) for name in dnnpipe.__all__}

# Small, so that the `shrink` example has few input sizes to try.
IMAGE_SIZE = (8, 8)
# Its logits are the means of the three channels.
EXTERNAL_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[N, 3, 16, 16] input) => (float[N, 3] logits) {
    means = GlobalAveragePool(input)
    logits = Flatten(means)
}
"""


@dataclass(frozen=True)
class Example:
    """A Python block of the manual. It runs in a directory that holds the files it names."""

    page_name: str
    line_number: int
    code: str

    def __str__(self):
        return f"{self.page_name}:{self.line_number}"


def find_code_blocks(page, language):
    return re.finditer(rf"(?s)```{language}\n(.*?)```", page.read_text("utf-8"))


def find_examples():
    for page in PAGES:
        if page.name in PAGES_WITHOUT_EXAMPLES:
            continue
        for block in find_code_blocks(page, "python"):
            line_number = block.string.count("\n", 0, block.start(1)) + 1
            yield Example(page.name, line_number, block[1])


EXAMPLES = list(find_examples())
# It starts Ray, so only a matrix test can run it. It reads `model.onnx` and `photos/`.
[RAY_EXAMPLE] = [example for example in EXAMPLES if "classify_on_ray" in example.code]
LOCAL_EXAMPLES = [example for example in EXAMPLES if example is not RAY_EXAMPLE]


def find_anchors(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_commands():
    for page in PAGES:
        for block in find_code_blocks(page, "sh"):
            script = block[1].replace("\\\n", "")
            yield from re.findall(r"(?m)(?:^|&& |-m |=1 )dnnpipe ([^>&\n]*)", script)


def find_public_functions():
    """Yield the name, function and docstring of each public function, method and property."""
    for name, member in PUBLIC_MEMBERS.items():
        if inspect.isfunction(member):
            yield name, member, inspect.getdoc(member)
            continue
        # An exception is caught, not constructed, and a dataclass documents `Attributes:`.
        if not issubclass(member, Exception) and "def __init__" in inspect.getsource(member):
            yield name, member.__init__, inspect.getdoc(member)
        for attribute_name, attribute in vars(member).items():
            function = get_underlying_function(attribute)
            if inspect.isfunction(function) and not attribute_name.startswith("_"):
                yield f"{name}.{attribute_name}", function, inspect.getdoc(function)


def get_underlying_function(attribute):
    if isinstance(attribute, property):
        return attribute.fget
    if isinstance(attribute, cached_property):
        return attribute.func
    return getattr(attribute, "__func__", attribute)


def get_return_type(function):
    """Resolve only the return annotation: parameters may name types that are imported lazily."""
    annotation = inspect.get_annotations(function).get("return")
    holder = SimpleNamespace(__annotations__={"return": annotation})
    namespace = PUBLIC_MEMBERS | vars(sys.modules[function.__module__])
    return typing.get_type_hints(holder, namespace)["return"]


def find_dnnpipe_types(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("dnnpipe."):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from find_dnnpipe_types(argument)


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory):
    """A directory with every file that an example reads."""
    directory = tmp_path_factory.mktemp("example-inputs")
    write_classes(directory / "photos", 10, size=IMAGE_SIZE)
    write_classes(directory / "unlabeled", 4, first=100, size=IMAGE_SIZE)
    write_file(directory / "photo.jpg", create_scene(333, 200))
    (directory / "classes.txt").write_text("\n".join(COLORS))
    onnx.save(onnx.parser.parse_model(EXTERNAL_MODEL), directory / "external.onnx")
    dnnpipe.train_model(directory / "photos", directory / "run", epochs=10)
    dnnpipe.export_model(directory / "run", directory / "model.onnx")
    shutil.copy(directory / "model.onnx", directory / "features.onnx")
    return directory


@pytest.fixture
def restored_log_level():
    logger = logging.getLogger("dnnpipe")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for relative_path, anchor in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        assert not anchor or anchor in find_anchors(target), f"{relative_path}#{anchor}"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    page_names = [page.name for page in DOCS_DIRECTORY.glob("*.md")]
    assert [name for name in page_names if f"(docs/{name})" not in readme] == []


@pytest.mark.parametrize("line", sorted(set(find_commands())))
def test_commands_parse(line):
    name, *arguments = (word for word in shlex.split(line, comments=True) if word != "...")
    context = get_command(app).commands[name].make_context(name, arguments)
    assert context.args == []


@pytest.mark.usefixtures("restored_log_level")
@pytest.mark.parametrize("example", LOCAL_EXAMPLES, ids=str)
def test_example_runs(example, example_inputs, backbone, tmp_path, monkeypatch):
    shutil.copytree(example_inputs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    if "train_model" in example.code:
        shutil.rmtree("run")
    if "export_model" in example.code:
        for path in tmp_path.glob("model.*"):
            path.unlink()
    if '["frame"]' in example.code:  # Only a pretrained model's resize configuration has a frame.
        source = f"timm/{backbone['model']}"
        dnnpipe.export_model(source, "model.onnx", weights=backbone["weights"], force=True)

    exec(compile(example.code, str(example), "exec"), {})


def test_ray_example_matches_the_api():
    nodes = list(ast.walk(ast.parse(RAY_EXAMPLE.code)))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    [call] = [node for node in calls if ast.unparse(node.func) == "dnnpipe.classify_on_ray"]
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    bound = inspect.signature(dnnpipe.classify_on_ray).bind(*call.args, **keywords)
    assert "preprocessing" not in bound.arguments  # It would accept a misspelled keyword.

    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    used_fields = {node.attr for node in attributes if ast.unparse(node.value) == "result"}
    result_fields = {field.name for field in fields(get_return_type(dnnpipe.classify_on_ray))}
    assert used_fields
    assert used_fields <= result_fields


@pytest.mark.parametrize("page_name", PAGE_RENDERERS)
def test_reference_is_current(page_name):
    page = (DOCS_DIRECTORY / page_name).read_text("utf-8")
    assert page == PAGE_RENDERERS[page_name](), f"docs/{page_name} is stale: run `make docs`"


def test_every_public_parameter_is_documented():
    undocumented = []
    for name, function, docstring in find_public_functions():
        _, sections = split_docstring(docstring or "")
        documented = {entry.lstrip("*") for entry in parse_entries(sections.get("Args", ""))}
        parameters = inspect.signature(function).parameters.keys() - {"self", "cls"}
        undocumented += [f"{name}({parameter})" for parameter in sorted(parameters - documented)]
    assert not undocumented, f"missing from `Args:`: {', '.join(undocumented)}"


def test_every_returned_type_is_importable():
    unexported = [
        f"{returned_type.__name__} (from {name})"
        for name, function, _ in find_public_functions()
        for returned_type in find_dnnpipe_types(get_return_type(function))
        if returned_type not in PUBLIC_MEMBERS.values()
    ]
    assert not unexported, f"missing from `dnnpipe.__all__`: {', '.join(unexported)}"


def load_extension_class(name):
    """A class that docs/extending.md defines."""
    blocks = find_code_blocks(DOCS_DIRECTORY / "extending.md", "python")
    [code] = [block[1] for block in blocks if f"class {name}(" in block[1]]
    namespace = {}
    exec(code, namespace)
    return namespace[name]


def test_example_backend_classifies(color_model):
    target = BackendTarget("onnxruntime", "cpu", precision="fp32")
    backend_type = load_extension_class("OnnxRuntimeBackend")
    BACKENDS.append(backend_type)
    BACKEND_TARGETS.append(target)
    try:
        classifier = dnnpipe.Classifier(color_model, "onnxruntime")
    finally:
        BACKENDS.remove(backend_type)
        BACKEND_TARGETS.remove(target)
    labels = [*COLORS] * 40
    predictions = list(classifier.classify_many(map(create_color_image, labels)))
    assert [prediction.label for prediction in predictions] == labels
    assert predictions[0].runtime.backend == "onnxruntime"


def test_example_pass_rewrites_its_operator():
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[1] x) => (float[1] y) {y = Sum(x, x)}'
    model = ir.from_onnx_text(text)
    assert load_extension_class("ReplaceSumWithAddPass")()(model).modified
    assert [node.op_type for node in model.graph] == ["Add"]
    onnx.checker.check_model(ir.to_proto(model))
