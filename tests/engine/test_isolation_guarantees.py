"""The three isolation guarantees, over generated nesting, data, writes and faults."""

import asyncio
import copy
import itertools
from dataclasses import dataclass

from engine_kit import line, nest, on, run, step, sub
from hypothesis import given, settings
from hypothesis import strategies as st

from npipeline import (
    CompositeContextConfiguration,
    CompositeContextKeys,
    InMemoryDeadLetterSink,
    OptimizationProfile,
    PipelineContext,
    PipelineExecutionError,
    ReplayDivergedError,
)
from pytest_npipeline.strategies import composite_configurations, context_data

MAPPINGS = ("parameters", "items", "properties")
CORRELATION = {
    CompositeContextKeys.PARENT_NODE_ID,
    CompositeContextKeys.PARENT_PIPELINE_ID,
    CompositeContextKeys.PARENT_PIPELINE_NAME,
}
STAMP = "written by "


class Fault(Exception):
    pass


POLICIES = {
    "none": None,
    "restart": on(Fault).restart(2).build(),
    "retry": on(Fault).retry(2).build(),
    "retry, then skip": on(Fault).retry(1, then="skip").build(),
}


@dataclass(frozen=True)
class Level:
    configuration: CompositeContextConfiguration
    writes: list  # (mapping, which of its containers, whether to empty it first)
    fan_out: int
    concurrency: int
    policy: str
    whole_stream: bool

    def options(self):
        options = {"context_configuration": self.configuration, "policy": POLICIES[self.policy]}
        if not self.whole_stream:
            return options | {"concurrency": self.concurrency}
        return options | {"policy": POLICIES["none" if self.policy == "none" else "restart"]}


@dataclass
class Visit:
    """One context: what it held when its first node ran, and after that node's writes."""

    context: PipelineContext
    parent: "Visit | None"
    level: Level | None
    stamp: str
    found: dict
    left: dict

    def family_stamps(self):
        return {self.stamp} | (self.parent.family_stamps() if self.parent else set())


def mappings_of(context):
    return {name: getattr(context, name) for name in MAPPINGS}


def snapshot(context):
    return {
        name: {key: copy.deepcopy(value) for key, value in data.items() if key not in CORRELATION}
        for name, data in mappings_of(context).items()
    }


def parts(value):
    yield value
    if isinstance(value, dict | list | set | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from parts(member)


def containers(value):
    return [part for part in parts(value) if isinstance(part, dict | list | set)]


def stamps(value):
    return {part for part in parts(value) if isinstance(part, str) and part.startswith(STAMP)}


def write(context, writes, stamp):
    for name, position, empties in writes:
        choices = containers(getattr(context, name))
        target = choices[-position % len(choices)]
        if empties:
            target.clear()
        if isinstance(target, dict):
            target[stamp] = [stamp]
        elif isinstance(target, list):
            target.append(stamp)
        else:
            target.add(stamp)


def visit_all(data, levels, faults, profile, tracked):
    """Run the nest. An item is the number of the visit that sent it."""
    root = PipelineContext(
        *copy.deepcopy(data),
        optimization_profile=profile,
        dead_letter_sink=InMemoryDeadLetterSink(),
        lineage_sink=[].append if tracked else None,
    )
    visits = [Visit(root, None, None, "", snapshot(root), snapshot(root))]
    numbers, calls = {}, itertools.count()

    def definition(level, *deeper):
        async def enter(sender, context):
            await asyncio.sleep(0)  # lets siblings in
            if id(context) not in numbers:
                numbers[id(context)] = len(visits)
                stamp, found = f"{STAMP}{len(visits)}", snapshot(context)
                write(context, level.writes, stamp)
                visits.append(
                    Visit(context, visits[sender], level, stamp, found, snapshot(context))
                )
            return [numbers[id(context)]] * level.fan_out

        def leave(item):
            if next(calls) in faults:
                raise Fault

        inner = [nest(definition(*deeper), **deeper[0].options())] if deeper else []
        return sub(
            lambda builder: builder.add_flat_map(enter),
            *inner,
            step(leave),
            whole_stream=level.whole_stream,
        )

    try:
        run(line([0, 0], nest(definition(*levels), **levels[0].options())), root)
    except PipelineExecutionError as error:
        # A skip inside a whole-stream child makes its replay differ.
        if not isinstance(error.__cause__, Fault | ReplayDivergedError):
            raise
    assert len(visits) > len(levels)
    return visits


levels = st.builds(
    Level,
    configuration=st.just(CompositeContextConfiguration.INHERIT_ALL) | composite_configurations(),
    writes=st.lists(
        st.tuples(st.sampled_from(MAPPINGS), st.integers(0, 5), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    fan_out=st.integers(1, 2),
    concurrency=st.integers(1, 3),
    policy=st.sampled_from(list(POLICIES)),
    whole_stream=st.sampled_from([False, False, False, True]),
)
scenarios = st.tuples(
    st.tuples(context_data(), context_data(), context_data()),
    st.integers(1, 4).flatmap(lambda depth: st.lists(levels, min_size=depth, max_size=depth)),
    st.sets(st.integers(0, 8), max_size=4),
    st.sampled_from(OptimizationProfile),
    st.booleans(),
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(scenarios)
def test_a_child_never_changes_its_parents_mappings(scenario):
    for visit in visit_all(*scenario):
        assert snapshot(visit.context) == visit.left


@seeded
@given(scenarios)
def test_a_child_gets_a_copy_of_what_it_inherits_and_nothing_else(scenario):
    for visit in visit_all(*scenario)[1:]:
        level, parent = visit.level, visit.parent
        # A whole-stream child may be made before its parent's first node has written.
        moments = [parent.left, parent.found] if level.whole_stream else [parent.left]
        inherited = [n for n in MAPPINGS if getattr(level.configuration, f"inherit_parent_{n}")]

        assert visit.found in [
            {name: moment[name] if name in inherited else {} for name in MAPPINGS}
            for moment in moments
        ]
        own, parents = (containers(mappings_of(v.context)) for v in (visit, parent))
        assert not set(map(id, own)) & set(map(id, parents))


@seeded
@given(scenarios)
def test_no_child_sees_the_writes_of_another_item_or_attempt(scenario):
    for visit in visit_all(*scenario)[1:]:
        assert stamps(visit.found) <= visit.parent.family_stamps()
        assert stamps(mappings_of(visit.context)) <= visit.family_stamps()
