"""A composite's dead letter is replayed through the whole composite, effects included."""

from dataclasses import replace

import pytest

from npipeline import (
    Fate,
    PipelineRunner,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    replay_dead_letters,
)
from npipeline.extend.dead_letters import MemoryLetters

REJECT = ResiliencePolicyBuilder().on_any().dead_letter().build()
RETRY = ResiliencePolicyBuilder().on_any().retry(1, 0, then="dead_letter").build()
SPLIT = ResiliencePolicyBuilder().on_any().split(then="dead_letter").build()


class Orders:
    """The composite `order` is a line of these steps. `check` rejects the item 1 while `down`."""

    def __init__(self, *steps, policy=REJECT):
        self.down, self.charged, self.letters = True, [], MemoryLetters()
        self.steps = steps
        self.policy = policy
        PipelineRunner().run(self.define)
        self.down = False

    def check(self, item):
        if self.down and item == 1:
            raise ValueError
        return item

    def charge(self, item):
        self.charged.append(item)
        return item

    def order(self, builder, context):
        last = builder.add_composite_input()
        for step in self.steps:
            if step == "sink":
                node = builder.add_sink(self.charge, "charge")
            elif step == "fork":
                node, detour = builder.add_transform(abs), builder.add_transform(int)
                builder.connect(last, detour, node)
            elif step == "nested":
                retry = ResiliencePolicyBuilder().on_any().retry(1, 0).build()
                node = builder.add_composite(self.inner, "inner", policy=retry)
            elif step == "parts":
                node = builder.add_flat_map(lambda item: [0, item])
            elif step.endswith("check"):
                node = builder.add_transform(self.check, "check", idempotent=step == "check")
            else:
                options = {} if step == "unmarked" else {"idempotent": False}
                node = builder.add_transform(self.charge, "charge", **options)
            builder.connect(last, node)
            last = last if step == "sink" else node
        builder.connect(last, builder.add_composite_output())

    def inner(self, builder, context):
        check = builder.add_transform(self.check, "check")
        charge = builder.add_transform(self.charge, "charge", idempotent=False)
        builder.connect(
            builder.add_composite_input(), check, charge, builder.add_composite_output()
        )

    def define(self, builder, context):
        builder.set_dead_letter_sink(self.letters)
        builder.connect(
            builder.add_source([1]),
            builder.add_composite(self.order, "order", policy=self.policy),
            builder.add_sink(id),
        )

    def replay(self, **options):
        return replay_dead_letters(self.define, self.letters, **options)


@pytest.mark.parametrize("allow", ["order::charge", "order"])
@pytest.mark.parametrize("steps", ["charge check", "sink check", "parts check charge"])
def test_a_node_with_effects_that_has_had_the_item_must_be_allowed(steps, allow):
    orders = Orders(*steps.split())
    [charged] = orders.charged
    with pytest.raises(ReplayRefusedError, match="--allow order::charge"):
        orders.replay()
    assert orders.charged == [charged]
    assert orders.replay(allow=[allow]).fates[Fate.SAVED] == 1
    assert orders.charged.count(charged) == 2


@pytest.mark.parametrize(
    ("steps", "policy"),
    [
        ("check charge", RETRY),
        ("check charge", SPLIT),
        ("fork check charge", REJECT),
        ("nested", REJECT),
    ],
)
def test_an_earlier_call_may_have_got_further_than_the_one_that_failed(steps, policy):
    with pytest.raises(ReplayRefusedError, match="::charge"):
        Orders(*steps.split(), policy=policy).replay()


def test_an_item_that_failed_again_further_on_in_the_composite_has_passed_its_own_node():
    orders = Orders("charge", "check")
    orders.letters = MemoryLetters(
        [replace(orders.letters.letters[0], decision_node_id="order::charge")]
    )
    with pytest.raises(ReplayRefusedError, match="--allow order::charge"):
        orders.replay()


@pytest.mark.parametrize("steps", ["check charge", "check sink", "unmarked check", "paid_check"])
def test_nodes_that_never_finished_the_item_or_declare_no_effects_need_no_option(steps):
    assert Orders(*steps.split()).replay().fates[Fate.SAVED] == 1
