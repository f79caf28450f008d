"""Several links to one gateway."""

import asyncio

import tunnelkit
from tests.lab.target import exchange
from tests.lab.waiting import eventually, free_port, until


async def test_connections_go_to_the_least_busy_link_and_losing_one_resets_only_its_own(sshd, link, echo):
    events = []
    settings = sshd.settings | {"links": 3, "reverse": f"{free_port()}:{echo.address}", "on_event": events.append}
    async with tunnelkit.open(link.address, **settings) as tunnel:
        await eventually(lambda: len(tunnel.status().links) == 3)
        streams = [await tunnel.connect(echo.address) for _ in range(6)]
        assert [each.connections for each in tunnel.status().links] == [2, 2, 2]
        link.cut_oldest()
        await eventually(lambda: tunnel.status().reconnects == 1 and tunnel.status().ready)
        assert [stream.readable for stream in streams] == [True, False, False] * 2
        assert tunnel.status().errors == {"link_lost": 2} and len(tunnel.status().links) == 3
        assert await asyncio.to_thread(exchange, tunnel.port) == b"ping"  # The reverse forward has moved.
        assert [event.kind for event in events] == ["connecting", *["up"] * 4]


async def test_a_burst_is_spread_over_all_links_though_one_still_has_an_older_connection(sshd, echo):
    async with tunnelkit.open(sshd.address, links=3, **sshd.settings) as tunnel:
        await eventually(lambda: len(tunnel.status().links) == 3)
        *finished, _ = [await tunnel.connect(echo.address) for _ in range(3)]
        for stream in finished:
            await stream.aclose()
        await eventually(lambda: [each.connections for each in tunnel.status().links] == [0, 0, 1])
        await asyncio.gather(*(tunnel.connect(echo.address) for _ in range(3)))
        assert [each.connections for each in tunnel.status().links] == [1, 1, 2]


def test_they_come_one_at_a_time_under_max_startups(make_sshd):
    server = make_sshd("MaxStartups 2")
    with tunnelkit.open(server.address, links=8, **server.settings) as tunnel:
        until(lambda: len(tunnel.status().links) == 8)
        assert (server.count("MaxStartups"), tunnel.status().reconnects) == (0, 0)


def test_a_new_client_leaves_a_silent_link_for_one_that_answers(sshd, link, echo):
    with tunnelkit.open(link.address, echo.address, links=2, keepalive=1000, **sshd.settings) as tunnel:
        until(lambda: len(tunnel.status().links) == 2)
        link.freeze_oldest()
        assert exchange(tunnel.port) == b"ping"
        until(lambda: tunnel.status().reconnects == 1)


def test_there_is_only_one_where_a_login_needs_a_person(make_quiz, caplog):
    quiz = make_quiz("secret")
    with tunnelkit.open(quiz.address, links=4, on_prompt=lambda prompt: "secret", **quiz.settings) as tunnel:
        assert [tunnel.remote("true").stdout for _ in range(10)] == [b"in\n"] * 10
        assert len(quiz.users) == 1 and "No more of the 4 links" in caplog.text
