"""A composite's dead letter is replayed through the whole composite, effects included."""

import pytest

from npipeline import (
    Fate,
    PipelineRunner,
    ReplayRefusedError,
    ResiliencePolicyBuilder,
    replay_dead_letters,
)
from npipeline.extend.dead_letters import MemoryLetters


class Orders:
    """The composite `order` is a line of these steps. `check` rejects the item 1 while `down`."""

    def __init__(self, *steps, retries=0):
        self.down, self.charged, self.letters = True, [], MemoryLetters()
        self.steps = steps
        self.policy = ResiliencePolicyBuilder().on_any().retry(retries, 0, "dead_letter").build()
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


def test_an_earlier_attempt_may_have_got_further_than_the_last():
    with pytest.raises(ReplayRefusedError, match="order::charge"):
        Orders("check", "charge", retries=1).replay()


@pytest.mark.parametrize("steps", ["check charge", "check sink", "unmarked check", "paid_check"])
def test_nodes_that_never_finished_the_item_or_declare_no_effects_need_no_option(steps):
    assert Orders(*steps.split()).replay().fates[Fate.SAVED] == 1
