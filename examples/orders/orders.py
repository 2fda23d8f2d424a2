"""Enriches a CSV of orders with a region and tax, and sets aside those that it cannot.

python orders.py [input.csv [output.csv [rejects.jsonl]]]
"""

import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from geo_service import GeoClient, SessionExpired, UnknownAddress, serving

from npipeline import (
    CircuitBreakerOptions,
    CompositeContextConfiguration,
    JsonLinesDeadLetterSink,
    NPipelineError,
    PipelineContext,
    PipelineDefinition,
    PipelineRunner,
    ResiliencePolicyBuilder,
    TransformNode,
)
from npipeline.connectors import CsvSink, CsvSource, RowError

TAX_RATES = {"north": Decimal("0.20"), "south": Decimal("0.10")}
WITH_PARAMETERS = CompositeContextConfiguration(inherit_parent_parameters=True)


@dataclass(frozen=True)
class Order:
    order_id: str
    postcode: str
    total: Decimal


@dataclass(frozen=True)
class EnrichedOrder:
    order_id: str
    region: str
    total: Decimal
    tax: Decimal


class LookUpRegion(TransformNode):
    """Holds a session with the geo service. A restart logs in again."""

    def __init__(self, client):
        self.client = client

    async def __aenter__(self):
        await self.client.log_in()

    async def __aexit__(self, *error):
        await self.client.log_out()

    async def transform(self, order, context):
        return order, await self.client.region_of(order.postcode)


def add_tax(located):
    order, region = located
    tax = (order.total * TAX_RATES[region]).quantize(Decimal("0.01"))
    return EnrichedOrder(order.order_id, region, order.total, tax)


class Pricing(PipelineDefinition):
    def define(self, builder, context):
        builder.connect(
            builder.add_composite_input(),
            builder.add_transform(add_tax, "tax"),
            builder.add_composite_output(),
        )


class Enrichment(PipelineDefinition):
    def define(self, builder, context):
        geo = context.parameters.get("geo") or GeoClient(int(context.parameters["geo_port"]))
        recover = (
            ResiliencePolicyBuilder()
            .on(TimeoutError, ConnectionError).retry(3)
            .on(SessionExpired).restart(2)
            .build()
        )  # fmt: skip
        builder.connect(
            builder.add_composite_input(),
            builder.add_transform(
                LookUpRegion(geo),
                "geo",
                timeout=5,
                policy=recover,
                circuit_breaker=CircuitBreakerOptions(failure_threshold=3, open_duration=60),
            ),
            builder.add_composite(Pricing, "price"),
            builder.add_composite_output(),
        )


class Orders(PipelineDefinition):
    def define(self, builder, context):
        bad_rows = ResiliencePolicyBuilder().on(RowError).dead_letter().build()
        reject = ResiliencePolicyBuilder().on(TimeoutError, UnknownAddress).dead_letter().build()
        builder.set_dead_letter_sink(JsonLinesDeadLetterSink(context.parameters["rejects"]))
        builder.connect(
            builder.add_source(
                CsvSource(context.parameters["input"], Order), "read", policy=bad_rows
            ),
            builder.add_composite(
                Enrichment, "enrich", policy=reject, context_configuration=WITH_PARAMETERS
            ),
            builder.add_sink(CsvSink(context.parameters["output"], EnrichedOrder), "save"),
        )


def main(source=None, output="enriched.csv", rejects="rejects.jsonl"):
    source = source or Path(__file__).with_name("orders.csv")
    with serving() as port:
        parameters = {"input": source, "output": output, "rejects": rejects, "geo_port": port}
        try:
            report = PipelineRunner().run(Orders, PipelineContext(parameters))
        except NPipelineError as error:
            sys.exit(str(error))
    rejected = sum(node.dead_lettered for node in report.nodes.values())
    print(f"{report.nodes['save'].emitted} orders in {output}, {rejected} set aside in {rejects}")


if __name__ == "__main__":
    main(*sys.argv[1:])
