import inspect
import pickle
import subprocess
import sys
from types import FunctionType

import pytest
from engine_kit import failure, line, refusing, step

import npipeline
import npipeline.extend

PROMISED = """
    Backoff CancellationToken CircuitBreakerOptions CircuitOpenError CompositeContextConfiguration
    CompositeContextKeys CompositeNaming DeadLetter Failure InMemoryDeadLetterSink
    JsonLinesDeadLetterSink MaterializationLimitError NPipelineError NodeExecutionStatus
    OptimizationProfile PipelineBuilder PipelineCancelledError PipelineContext PipelineDefinition
    PipelineExecutionError PipelineGraph PipelineRunner PipelineValidationError RateLimit
    ReplayDivergedError ResilienceDecision ResiliencePolicyBuilder RunReport SinkNode SourceNode
    StatefulNode StreamTransformNode TransformNode hookimpl
"""


def test_the_export_list_is_exactly_the_public_names():
    public = {
        name
        for name, value in vars(npipeline).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    }

    assert sorted(npipeline.__all__) == sorted(public)
    assert set(PROMISED.split()) <= public


@pytest.mark.parametrize("name", [name for name in npipeline.__all__ if name.endswith("Error")])
def test_every_error_derives_from_the_base(name):
    assert issubclass(getattr(npipeline, name), npipeline.NPipelineError)


def test_an_error_can_be_sent_to_another_process():
    error = failure(line([1], step(refusing(1))))

    restored = pickle.loads(pickle.dumps(error))

    assert (str(restored), restored.node_id, restored.report) == (str(error), "step", error.report)


def test_a_run_imports_no_library_but_pluggy_and_telemetry_names_its_extra():
    program = """
import sys
before = set(sys.modules)
import npipeline
npipeline.PipelineRunner().run(lambda b, c: b.connect(b.add_source([1]), b.add_sink(id)))
new = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(n for n in new - sys.stdlib_module_names if not n.startswith("_")))
sys.modules["opentelemetry"] = None
import npipeline.telemetry
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert done.stdout.split() == ["npipeline", "pluggy"]
    assert "Install npipeline with its otel extra" in done.stderr


def has_own_docstring(value):
    # A dataclass or named tuple without one is given its signature, and an enum a stock phrase.
    text = value.__doc__ or ""
    return text and not text.startswith((f"{getattr(value, '__name__', '')}(", "An enumeration"))


@pytest.mark.parametrize("module", [npipeline, npipeline.extend], ids=lambda m: m.__name__)
def test_every_public_class_function_and_method_has_a_docstring(module):
    exported = {name: getattr(module, name) for name in module.__all__}
    public = {
        name: value
        for name, value in exported.items()
        if inspect.isclass(value) or inspect.isfunction(value)
    }
    for name, cls in list(public.items()):
        own = [base for base in getattr(cls, "__mro__", ()) if "npipeline" in base.__module__]
        for member in {member for base in own for member in vars(base) if member[0] != "_"}:
            value = inspect.getattr_static(cls, member)
            if isinstance(value, FunctionType | property | classmethod | staticmethod):
                public[f"{name}.{member}"] = value

    assert len(public) > len(exported) / 2
    assert [name for name, value in public.items() if not has_own_docstring(value)] == []
