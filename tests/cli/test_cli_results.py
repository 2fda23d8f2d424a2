"""Exit code 3, and output that users' text cannot forge."""

import json

import pytest

JOBS = """
from npipeline import *

def fail(item):
    raise ValueError

def fail_on_odd(item):
    return fail(item) if item % 2 else item

skip = dict(policy=ResiliencePolicyBuilder().on_any().skip().build())
letter = dict(policy=ResiliencePolicyBuilder().on_any().dead_letter().build())
split = dict(policy=ResiliencePolicyBuilder().on_any().split(then="skip").build())

def child(*steps, **options):
    return lambda b, context: b.connect(
        b.add_composite_input(**options), *(step(b) for step in steps), b.add_composite_output()
    )

def job(*steps, items=range(4), sink=lambda b: b.add_sink(id)):
    return lambda b, context: b.connect(b.add_source(items), *(step(b) for step in steps), sink(b))

drop_all = lambda b: b.add_transform(fail, **skip)
drop_odd = lambda b: b.add_transform(fail_on_odd, **skip)
failing_sink = lambda b: b.add_sink(fail, **letter)
batch = lambda b: b.add_batch(3)

def branches(b, context):
    source = b.add_source(range(4))
    b.connect(source, failing_sink(b))
    b.connect(source, b.add_sink(id))
"""


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ("job(drop_all)", 3),
        ("job(sink=failing_sink)", 3),
        ("job(drop_odd, sink=failing_sink)", 3),
        ("job(batch, sink=failing_sink)", 3),
        ("job(batch, sink=lambda b: b.add_sink(fail, **split))", 3),
        ("job(lambda b: b.add_flat_map(lambda n: [n, n]), drop_all)", 3),
        ("job(drop_all, lambda b: b.add_aggregate(initial=0, accumulate=max))", 3),
        ("job(lambda b: b.add_composite(child(drop_all)))", 3),
        ("job(lambda b: b.add_composite(child(drop_all, whole_stream=True)))", 3),
        ("job(lambda b: b.add_composite(child(lambda b: b.add_transform(fail)), **skip))", 3),
        ("job(drop_all, items=[])", 0),
        ("job(drop_odd)", 0),
        ("job(lambda b: b.add_filter(lambda n: n % 2), drop_all)", 0),
        ("job(drop_odd, lambda b: b.add_flat_map(lambda n: []))", 0),
        ("job(batch, sink=lambda b: b.add_sink(lambda ns: any(ns) and fail(ns), **split))", 0),
        ("job(lambda b: b.add_composite(child(drop_odd)))", 0),
        ("branches", 3),
        ("job(lambda b: b.add_filter(lambda n: n % 2), sink=failing_sink)", 3),
        ("job(sink=lambda b: b.add_sink(fail_on_odd, **skip))", 0),
    ],
)
def test_exit_3_means_that_every_item_was_dropped(npipeline, shop, job, code):
    (shop / "jobs.py").write_text(f"{JOBS}\nJob = {job}")
    result = npipeline("run jobs:Job --dead-letters letters.jsonl --json")
    assert (result.exit_code, json.loads(result.stdout)["all_dropped"]) == (code, code == 3)
    assert ("skipped every item" in result.stderr) == (code == 3)


def test_exit_3_names_the_one_sink_that_saved_nothing(npipeline, shop):
    (shop / "jobs.py").write_text(JOBS)
    said = npipeline("run jobs:branches --dead-letters letters.jsonl").stderr
    assert "The sink 'fail' dead-lettered or skipped every item that reached it." in said


def test_exit_3_for_stages_whose_every_line_is_unreadable(npipeline, shop):
    (shop / "count.json").write_text('[{"$facet": {"all": []}}]')
    assert npipeline("run count.json --dead-letters bad.jsonl", "a,b\n1,2\n").exit_code == 3


def test_documents_that_a_skipping_step_passes_on_are_not_dropped(npipeline, shop):
    step = {"pipeline": [{"$set": {"r": {"$abs": "a"}}}], "perDocument": True, "onError": "skip"}
    (shop / "skip.json").write_text(json.dumps([{"$subPipeline": [step]}]))
    result = npipeline("run skip.json", "{}\n")
    assert (result.exit_code, result.stdout) == (0, "{}\n")


def test_exit_3_for_a_replay_in_which_every_letter_fails_again(npipeline):
    npipeline("run shop.py:Orders -p output=out.csv")
    result = npipeline("dead-letters replay rejects.jsonl shop.py:Orders -p output=none.csv")
    assert result.exit_code == 3


def test_a_replay_that_was_interrupted_needs_a_choice(npipeline, shop):
    (shop / "jobs.py").write_text(
        f"{JOBS}\nimport os\n"
        "def pay(item):\n    raise ValueError if not os.path.exists('a.jsonl.replayed') else OSError\n"
        "policy = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()\n"
        "Job = job(items=[1], sink=lambda b: b.add_sink(pay, policy=policy))"
    )
    npipeline("run jobs:Job --dead-letters a.jsonl")
    replay = "dead-letters replay a.jsonl jobs:Job"
    assert npipeline(replay).exit_code == 1

    assert "--interrupted" in npipeline(replay).stderr
    assert npipeline(f"{replay} --interrupted skip").exit_code == 0
    assert npipeline(f"{replay} --interrupted repeat").exit_code == 1


FORGERY = r"""
from npipeline import *

TEXT = "x\nFORGED\rFORGED\u2028FORGED\x85FORGED\x1b[2K\u202e."

def fail(item):
    error = (ValueError if item else ZeroDivisionError)(TEXT)
    error.add_note(TEXT)
    if item == 2:
        raise ExceptionGroup(TEXT, [error]) from KeyError(TEXT)
    raise error

class Job(PipelineDefinition):
    pipeline_name = TEXT

    def define(self, builder, context):
        policy = ResiliencePolicyBuilder().on(ZeroDivisionError).dead_letter()
        items = context.parameters.get("items", [0])
        if items == "invalid":
            fail(1)
        sink = builder.add_sink(fail, TEXT, policy=policy.build())
        builder.connect(builder.add_source(items), sink)
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("run forgery:Job", 3),
        ("run forgery:Job -p items:=[1]", 1),
        ("run forgery:Job -p items:=[1] -v", 1),
        ("run forgery:Job -p items:=[2]", 1),
        ("run forgery:Job -p items=invalid", 2),
        ("check forgery:Job -p items=invalid", 2),
        ("check forgery:Job", 0),
        ("graph forgery:Job", 0),
        ("graph forgery:Job --mermaid", 0),
        ("dead-letters show letters.jsonl", 0),
    ],
)
def test_error_text_and_names_forge_no_line(npipeline, shop, arguments, code):
    (shop / "forgery.py").write_text(FORGERY)
    npipeline("run forgery:Job --dead-letters letters.jsonl")
    option = "" if "show" in arguments else " --dead-letters letters.jsonl"

    result = npipeline(arguments + option)

    output = result.output
    assert (result.exit_code, "FORGED" in output) == (code, True)
    assert not any(line.lstrip().startswith("FORGED") for line in output.splitlines())
    assert output.replace("\n", "").isprintable()
