"""Worker processes that share a group, while one is killed, one joins and the network fails."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from broker_helpers import PATIENCE, Stream, behind_proxy, until

CAP = 10
SHORT_SESSIONS = {
    "session.timeout.ms": 3000,
    "heartbeat.interval.ms": 200,
    "reconnect.backoff.ms": 10,
}


@pytest.mark.slow
def test_no_message_is_lost_and_repeats_stay_within_the_cap(broker, tmp_path, capfd):
    is_redis = isinstance(broker, Stream)
    if not (is_redis or broker.is_mock):
        pytest.skip("the proxy knows only the mock cluster's addresses")
    config = {} if is_redis else broker.classic | SHORT_SESSIONS
    workers, numbers, sent = [], itertools.count(), []

    def start(address):
        (path := tmp_path / f"{len(workers)}.txt").touch()
        script = Path(__file__).with_name("group_worker.py")
        arguments = [address, broker.name, json.dumps(config), str(CAP), path]
        workers.append(subprocess.Popen([sys.executable, script, *arguments]))

    def saved(worker="*"):
        return [int(n) for path in tmp_path.glob(f"{worker}.txt") for n in path.read_text().split()]

    def feed_until(condition):
        def feed():
            for _ in range(6 * CAP - len(sent) + len(set(saved()))):
                sent.append(number := next(numbers))
                broker.send([number], **{} if is_redis else {"partition": number % 4})
            return condition()

        until(feed)

    with behind_proxy(broker) as (address, proxies):
        try:
            start(address)
            start(address)
            feed_until(lambda: min(len(saved(0)), len(saved(1))) > 2 * CAP)
            workers[0].kill()
            start(address)
            feed_until(lambda: len(saved(2)) > CAP)
            for proxy in proxies:
                proxy.cut()
            goal = len(saved()) + 4 * CAP
            feed_until(lambda: len(saved()) > goal)
            until(lambda: broker.acknowledged() == len(sent))
            for worker in workers[1:]:
                worker.terminate()
            assert [worker.wait(PATIENCE) for worker in workers] == [-9, 0, 0]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()

    assert set(saved()) == set(sent)
    # How often a Kafka group rebalances depends on when its workers start, so they must tell.
    told = [int(n) for n in re.findall(r"that may repeat: (\d+)", capfd.readouterr().err)]
    assert max(told, default=0) <= CAP
    assert len(saved()) - len(sent) <= CAP + sum(told)
