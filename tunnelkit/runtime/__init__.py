"""Tasks, threads, loops, sockets and forks: what any asyncio program needs, with nothing about SSH."""
