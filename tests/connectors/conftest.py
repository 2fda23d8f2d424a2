import pytest

from npipeline import (
    InMemoryDeadLetterSink,
    PipelineContext,
    PipelineExecutionError,
    PipelineRunner,
    ResiliencePolicyBuilder,
)


@pytest.fixture(scope="session")
def run():
    """Connects a source to a sink, through `via` if given. Raises the node's own error."""

    def run(source, sink, *, via=None, letters=None, source_policy=None, batch=None, **options):
        def define(builder, context):
            nodes = [builder.add_source(source, "read", policy=source_policy)]
            nodes += [builder.add_transform(via, "via")] if via else []
            nodes += [builder.add_batch(batch)] if batch else []
            builder.connect(*nodes, builder.add_sink(sink, "save", **options))

        try:
            return PipelineRunner().run(define, PipelineContext(dead_letter_sink=letters))
        except PipelineExecutionError as error:
            raise error.__cause__ from None

    return run


@pytest.fixture(scope="session")
def read(run):
    def read(source):
        rows = []
        run(source, rows.append)
        return rows

    return read


@pytest.fixture(scope="session")
def sift(run):
    """The good rows, and the dead letters of the bad ones."""

    def sift(source):
        rows, sink = [], InMemoryDeadLetterSink()
        policy = ResiliencePolicyBuilder().on_any().dead_letter().build()
        run(source, rows.append, letters=sink, source_policy=policy)
        return rows, list(sink.letters)

    return sift


@pytest.fixture
def save(tmp_path):
    def save(content, name="in.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
