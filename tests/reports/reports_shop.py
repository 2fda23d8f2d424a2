"""Pipelines for the reports' tests. `Pricing` has 5 paths, and `Shop` 4 more."""

from npipeline import (
    CircuitBreakerOptions,
    InMemoryDeadLetterSink,
    PipelineDefinition,
    ResiliencePolicyBuilder,
)

PATIENT = (
    ResiliencePolicyBuilder()
    .on(TimeoutError).retry(2, backoff=10, then="dead_letter")
    .on(KeyError).skip()
    .build()
)  # fmt: skip


class Pricing(PipelineDefinition):
    def define(self, builder, context):
        breaker = CircuitBreakerOptions(failure_threshold=3, open_duration=60)
        builder.connect(
            builder.add_composite_input(),
            builder.add_transform(abs, "price", policy=PATIENT, circuit_breaker=breaker),
            builder.add_composite_output(),
        )


class Shop(PipelineDefinition):
    def define(self, builder, context):
        builder.set_dead_letter_sink(InMemoryDeadLetterSink())
        again = ResiliencePolicyBuilder().on(OSError).retry(1, backoff=1).build()
        builder.connect(
            builder.add_source([1, 2, 3], "read"),
            builder.add_composite(Pricing, "pricing"),
            builder.add_sink([].append, "save", policy=again),
        )


def chain(*steps, items=(1, 2, 3), default=None):
    """A definition: a source, a node made by each of `steps` from the builder, and a sink."""

    def line(builder, context):
        builder.set_resilience_policy(default)
        source = builder.add_source(list(items), "source")
        middle = [step(builder) for step in steps]
        builder.connect(source, *middle, builder.add_sink([].append, "sink"))

    return line
