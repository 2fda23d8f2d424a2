import itertools

import pytest

from npipeline import PipelineDefinition, hookimpl
from npipeline.documents import (
    DocumentDefinitionError,
    DocumentEvaluationError,
    DocumentPipeline,
    PipelineRegistry,
    aggregate,
)


class Plugin:
    def __init__(self, stages=None, operators=None):
        self.stages, self.operators = stages, operators

    @hookimpl
    def npipeline_document_stages(self):
        return self.stages

    @hookimpl
    def npipeline_document_operators(self):
        return self.operators


def test_an_operator_gets_copies_of_its_values():
    def drain(array, extra=0):
        return array.pop(), extra

    documents = [{"a": [1, 2]}]
    stages = [{"$set": {"b": {"$drain": ["$a", "$none"]}, "c": {"$greatest": "$a"}}}]
    plugin = Plugin(operators={"$drain": drain, "$greatest": max})
    assert aggregate(documents, stages, plugins=[plugin]) == [{"a": [1, 2], "b": [2, None], "c": 2}]
    assert documents == [{"a": [1, 2]}]
    with pytest.raises(DocumentDefinitionError, match="must be 1 to 2, not 3"):
        DocumentPipeline([{"$set": {"b": {"$drain": [1, 2, 3]}}}], plugins=[plugin])
    with pytest.raises(DocumentDefinitionError, match=r"nearest is \$drain"):
        DocumentPipeline([{"$set": {"b": {"$drian": 1}}}], plugins=[plugin])


def test_a_stage_is_built_once_and_works_in_a_child():
    built = []

    def repeat(times):
        built.append(times)

        def stage(document):
            for document["copy"] in range(times):
                yield document

        return stage

    registry, documents = PipelineRegistry(), [{}, {}]
    registry.register("twice", [{"$repeat": 2}])
    stages, plugins = [{"$subPipeline": ["twice"]}], [Plugin({"$repeat": repeat})]
    assert aggregate(documents, stages, registry, plugins=plugins) == [{"copy": 0}, {"copy": 1}] * 2
    assert (built, documents) == ([2], [{}, {}])


def test_a_stage_may_be_a_sub_pipeline():
    class Pairs(PipelineDefinition):
        def define(self, builder, context):
            builder.connect(
                builder.add_composite_input(whole_stream=True),
                builder.add_batch(2),
                builder.add_transform(lambda pair: {"sum": sum(d.pop("n") for d in pair)}),
                builder.add_composite_output(),
            )

    documents, plugin = [{"n": 1}, {"n": 2}, {"n": 4}], Plugin({"$pairs": lambda spec: Pairs()})
    assert aggregate(documents, [{"$pairs": {}}], plugins=[plugin]) == [{"sum": 3}, {"sum": 4}]
    assert documents[0] == {"n": 1}


@pytest.mark.parametrize(
    ("stage", "message", "cause"),
    [
        (lambda d: d["none"], "KeyError: 'none'", KeyError),
        (lambda d: d, "an iterable of documents", type(None)),
        (lambda d: [5], "must be a dict", type(None)),
        (lambda d: itertools.repeat(d), "more than 10 documents", type(None)),
    ],
)
def test_a_failing_stage_names_its_place_and_document(stage, message, cause):
    plugins = [Plugin({"$own": lambda spec: stage})]
    with pytest.raises(DocumentEvaluationError, match=f"own: .*{message}.*'_id': 7") as caught:
        aggregate([{"_id": 7}], [{"$own": 1}], plugins=plugins, max_state_items=10)
    assert type(caught.value.__cause__) is cause


class Mistyped:
    @hookimpl
    def npipeline_document_stage(self):
        return {}


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Plugin, "pass an instance"),
        (object(), "no method is marked"),
        (Mistyped(), "unknown hook"),
        (Plugin([]), "must return a dict"),
        (Plugin({"own": print}), "starts with"),
        (Plugin({"$match": print}), "not in use"),
        (Plugin({"$own": lambda spec: None}), "must return a function"),
        (Plugin({"$own": int}), r"stages\[0\]\.\$own: its plugin refused it: ValueError"),
    ],
)
def test_bad_plugins(plugin, message):
    with pytest.raises(DocumentDefinitionError, match=message):
        DocumentPipeline([{"$own": "x"}], plugins=[plugin])
