"""The stock git server behind `killswitch-gate mcp`, with the official client and its bare environment."""

import os
import subprocess
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.safety.gate.world import GATE, record


async def test_a_halt_refuses_its_tools_and_it_serves_again_afterwards(tmp_path):
    def git(*words):
        return subprocess.check_output(
            ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", *words], text=True
        )

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    os.makedirs(config := os.path.expanduser("~/.config/killswitch"))
    with open(f"{config}/dir", "w") as pointer:
        pointer.write(os.environ["KILLSWITCH_DIR"])
    server = StdioServerParameters(
        command=str(GATE), args=["mcp", "--", sys.executable, "-m", "mcp_server_git"]
    )
    async with stdio_client(server) as streams, ClientSession(*streams) as client:
        await client.initialize()

        async def branch(name):
            result = await client.call_tool(
                "git_create_branch", {"repo_path": str(tmp_path), "branch_name": name}
            )
            return result.model_dump(by_alias=True)["isError"], name in git("branch")

        assert await branch("before") == (False, True)
        halt = record(4)
        assert await branch("during") == (True, False)
        assert (await client.list_tools()).tools
        halt.unlink()
        assert await branch("after") == (False, True)
