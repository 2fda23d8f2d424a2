"""A small pipeline whose letters the tests write, interrupt and replay."""

import pytest

from npipeline import (
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
    replay_dead_letters,
)

REJECT = ResiliencePolicyBuilder().on(ValueError).dead_letter().build()


class Shop:
    """`check` rejects all items while `down`. `save` loses its reply for those in `lost`."""

    def __init__(self, letters):
        self.letters = letters
        self.down, self.lost, self.saved = False, [], []
        self.error = ValueError("down")
        self.items, self.batch, self.options = [], None, {}
        self.check_options = {"idempotent": True}
        self.wrap = lambda builder, **options: builder.add_sink(self.save, "save", **options)

    def check(self, item):
        if self.down:
            raise self.error
        return item

    def save(self, item):
        self.saved.append(item)
        if item in self.lost:
            self.lost.remove(item)
            raise TimeoutError

    def define(self, builder, context):
        builder.set_dead_letter_sink(self.letters)
        builder.connect(
            builder.add_source(self.items),
            *([builder.add_batch(self.batch)] if self.batch else []),
            builder.add_transform(self.check, "check", policy=REJECT, **self.check_options),
            self.wrap(builder, **self.options),
        )

    def reject(self, *items):
        self.items, self.down = list(items), True
        run_id = PipelineRunner().run(self.define).run_id
        self.down = False
        return run_id

    def replay(self, **options):
        return replay_dead_letters(self.define, self.letters, **options)

    def interrupt(self, item):
        self.lost = [item]
        with pytest.raises(PipelineExecutionError):
            self.replay()
