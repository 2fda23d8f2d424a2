"""A Dask scheduler and its workers, each a process that is confined to 127.0.0.1."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from remote_nodes import refuse_all_but_loopback

# With a host for both servers, Dask binds no other interface and never calls get_ip().
ON_LOOPBACK = {
    "host": "127.0.0.1",
    "port": 0,
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}


@contextmanager
def cluster(workers, folder):
    """Gives a client, and the workers' processes."""
    from distributed import Client

    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "DASK_TEMPORARY_DIRECTORY": str(folder),
    }
    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, str(Path(__file__)), *arguments]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        address = start().stdout.readline().strip()
        assert address.startswith("tcp://127.0.0.1:"), "the scheduler did not start"
        processes = [start(address) for _ in range(workers)]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
            yield client, processes


async def serve(scheduler_address=None):
    from distributed import Scheduler, Worker

    server = (
        Worker(scheduler_address, nthreads=1, **ON_LOOPBACK)
        if scheduler_address
        else Scheduler(**ON_LOOPBACK)
    )
    async with server:
        print(server.address, flush=True)
        await server.finished()


if __name__ == "__main__":
    sys.addaudithook(refuse_all_but_loopback)
    os.environ["DASK_LOGGING__DISTRIBUTED"] = "error"
    asyncio.run(serve(*sys.argv[1:]))
