"""`python -m tests.lab.wine COMMAND…` starts an sshd and an agent on Linux, and runs a Windows command beside them."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.lab.agent import Agent
from tests.lab.sshd import Sshd
from tests.lab.target import Target


def outside_sshd():
    """That sshd as a test on Windows sees it. `agent_port` leads to an agent that has its key."""
    if "LAB_SSHD" not in os.environ:
        pytest.skip("tests/windows starts the sshd for this")
    server = SimpleNamespace(**json.loads(os.environ["LAB_SSHD"]))
    server.key, server.known_hosts, server.host_key = (Path(f"Z:{path}") for path in server.paths)
    server.settings, server.flags = Sshd.settings.fget(server), Sshd.flags.fget(server)
    return server


def main(command):
    with tempfile.TemporaryDirectory() as folder, Sshd(folder, "LogLevel INFO") as sshd, Agent(sshd.key) as agent:

        async def to_agent(reader, writer):
            from_agent, towards = await asyncio.open_unix_connection(agent.path)
            while request := await reader.read(1 << 16):
                towards.write(request)
                writer.write(await from_agent.read(1 << 16))

        with Target(to_agent) as bridge:
            facts = {name: getattr(sshd, name) for name in ("host", "port", "user", "address")}
            facts |= {"paths": [*map(str, (sshd.key, sshd.known_hosts, sshd.host_key))], "agent_port": bridge.port}
            # Wine takes only pipes as streams, and its own processes keep them open after the command has ended.
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(["wine", *command], env=os.environ | {"LAB_SSHD": json.dumps(facts)}, **pipes)
            with subprocess.Popen(["cat"], stdin=process.stdout):
                status = process.wait()
                subprocess.run(["wineserver", "-k"])
            return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
