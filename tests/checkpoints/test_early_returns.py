import pytest

from npipeline import Checkpoint, PipelineContext, PipelineRunner, Position
from npipeline.extend.checkpoints import MemoryStore


class Crash(BaseException):
    pass


@pytest.mark.parametrize("crashes", [False, True])
def test_a_position_does_not_pass_items_that_a_stream_node_never_read(crashes, caplog):
    store, rows, limit, saved = MemoryStore(), [1], [99], []
    crash = [Crash()] if crashes else []

    def read(*, position):
        yield from rows[position or 0 :]
        yield Position(len(rows))

    async def first(items):
        async for item in items:
            yield item
            if item == limit[0]:
                return

    def other():
        yield from range(9)
        if crash and limit[0] == 2:
            raise crash.pop()

    def job(b, context):
        head = b.add_stream_transform(first, stateless=True)
        b.connect(b.add_source(read), head, b.add_sink(saved.append))
        b.connect(b.add_source(other, on_restart="replay"), b.add_sink(id))

    def run():
        PipelineRunner().run(job, PipelineContext(checkpoint=Checkpoint(store, every_items=1)))

    run()
    rows += [2, 3, 4]
    limit[0] = 2
    if crashes:
        with pytest.raises(Crash):
            run()
    run()
    assert saved == [1, 2]
    assert "from where this one began" in caplog.text
    limit[0] = 99
    run()
    assert saved == [1, 2, 2, 3, 4]
