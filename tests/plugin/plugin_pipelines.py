"""Small pipelines that the plugin's tests share."""

from npipeline import Backoff, ResiliencePolicyBuilder


def double(number):
    return number * 2


async def double_async(number):
    return number * 2


def on_any():
    return ResiliencePolicyBuilder().on_any()


def retrying(times=3, delay=1, **options):
    return on_any().retry(times, Backoff.fixed(delay), **options).build()


def line(node=double, items=(1, 2, 3), **options):
    """read -> work -> save"""

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(items, "read"),
            builder.add_transform(node, "work", **options),
            builder.add_sink(lambda item: None, "save"),
        )

    return pipeline


def child(node=double, **options):
    """input -> work -> output"""

    def sub_pipeline(builder, context):
        builder.connect(
            builder.add_composite_input(),
            builder.add_transform(node, "work", **options),
            builder.add_composite_output(),
        )

    return sub_pipeline


def around(definition, **options):
    """input -> inner -> output"""

    def middle(builder, context):
        builder.connect(
            builder.add_composite_input(),
            builder.add_composite(definition, "inner", **options),
            builder.add_composite_output(),
        )

    return middle


def parent(definition, items=(1, 2, 3), **options):
    """read -> enrich -> save"""

    def pipeline(builder, context):
        builder.connect(
            builder.add_source(items, "read"),
            builder.add_composite(definition, "enrich", **options),
            builder.add_sink(lambda item: None, "save"),
        )

    return pipeline
