import asyncio
import itertools

import pytest

from tests.lab.fleet import FIRST, SECOND
from tests.lab.tls import Authority
from tests.lab.waiting import eventually
from tests.lab.web import over_tls, read_request, reply
from tunnelkit import FleetError, SettingsError
from tunnelkit.fleet import Fleet, Machine

WWW = "[Service]\nExecStart=/bin/www \\\n  --port 80\nExecStartPre=\n"
GLOBAL = WWW + "[X-Fleet]\nGlobal=true\n"


async def test_250_units_and_their_states_list_whole(fleet, fake):
    names = [f"u{n:03}.service" for n in range(250)]
    for name in names:
        fake.add(name, GLOBAL, "launched")
    fake.settle()
    assert [unit.name for unit in await fleet.units()] == names
    assert len(await fleet.states()) == 500
    assert [state.name for state in await fleet.states(machine_id=SECOND)] == names
    assert [(s.machine_id, s.sub_state) for s in await fleet.states(names[0])] == [
        (FIRST, "running"),
        (SECOND, "running"),
    ]
    assert await fleet.machines() == [Machine(FIRST, "192.0.2.1", {"region": "lab"}), Machine(SECOND, "192.0.2.2", {})]


async def test_the_same_content_is_unchanged_however_it_is_laid_out(fleet, fake):
    assert (await fleet.apply("www.service", WWW, dry_run=True)).action == "created"
    assert fake.writes == []
    assert (await fleet.apply("www.service", WWW)).state == "launched"
    again = "# www\n" + WWW.replace("ExecStartPre=", "\n[Service]\n  ExecStartPre = ").replace("\n", "\r\n")
    assert (await fleet.apply("www.service", again, state="launched")).action == "unchanged"
    assert len(fake.writes) == 1
    assert (await fleet.apply("www.service", WWW, state="loaded")).action == "updated"
    assert (await fleet.apply("www.service", WWW)).action == "unchanged"
    unit = await fleet.unit("www.service")
    assert (unit.text, unit.desired_state, unit.hash) == (WWW, "loaded", fake.states[0]["hash"])


@pytest.mark.parametrize("in_place", [True, False], ids=["fleet 1.0", "before 0.13"])
async def test_other_content_takes_replace_and_keeps_its_state(fleet, fake, in_place):
    fake.replaces = in_place
    changed = WWW.replace("80", "81")
    await fleet.apply("www.service", WWW, state="loaded")
    with pytest.raises(FleetError, match=r"(?s)replace=True.*\n-  --port 80\n\+  --port 81"):
        await fleet.apply("www.service", changed, state="launched")
    assert len(fake.writes) == 1
    assert (await fleet.apply("www.service", changed, replace=True)).action == "replaced"
    assert (fake.units["www.service"]["text"], fake.units["www.service"]["desired"]) == (changed, "loaded")
    assert any(method == "DELETE" for method, _ in fake.writes) != in_place


async def test_bad_names_states_and_options_are_never_sent(fleet, fleet_socket):
    for name in (
        "www",
        "www.",
        "www.bar",
        "a@b.mount",
        "a b.service",
        "@a.service",
        "../x.service",
        "a" * 249 + ".service",
    ):
        for call in (fleet.apply(name, WWW), fleet.destroy(name), fleet.set_state(name, "loaded")):
            with pytest.raises(SettingsError, match="Bad unit name"):
                await call
    for call, message in [
        (fleet.set_state("www.service", "running"), "inactive, loaded or launched"),
        (fleet.apply("www.service", WWW, state=""), "inactive, loaded or launched"),
        (fleet.apply("www@.service", WWW, state="launched"), r"template.*www@1\.service"),
        (fleet.apply("www.service", GLOBAL + "MachineID=1", replace=True), "MachineID cannot go with Global"),
        (fleet.apply("www.service", WWW + "[X-Fleet]\nMachineOf=db.service\nConflicts=d*"), "Conflicts rules out"),
        (fleet.wait("www.service", timeout=-1), "timeout"),
    ]:
        with pytest.raises(SettingsError, match=message):
            await call
    assert fleet_socket.total == 0


async def test_templates_escaped_names_and_missing_units(fleet, fake):
    assert (await fleet.apply("www@.service", WWW)).state == "inactive"
    await fleet.apply("a\\x2db.mount", GLOBAL + "Global=false\nMachineID=1")
    assert sorted(fake.units) == ["a\\x2db.mount", "www@.service"]
    assert [await fleet.destroy("a\\x2db.mount") for _ in range(2)] == [True, False]
    for call in (fleet.set_state("gone.service", "loaded"), fleet.wait("gone.service")):
        with pytest.raises(FleetError, match=r"no unit gone\.service"):
            await call


@pytest.mark.parametrize("text", [WWW, GLOBAL], ids=["one machine", "global"])
async def test_wait_lasts_until_machines_have_the_state_and_the_content(fleet, fake, tunnel, text):
    fake.prompt = False
    for change in (
        fleet.apply("www.service", text),
        fleet.apply("www.service", text.replace("80", "81"), replace=True),
        fleet.set_state("www.service", "loaded"),
        fleet.set_state("www.service", "inactive"),
    ):
        await change
        reads = fake.reads
        waiting = asyncio.create_task(fleet.wait("www.service"))
        await eventually(lambda reads=reads, waiting=waiting: fake.reads > reads + 2 or waiting.done())
        assert not waiting.done()
        fake.settle()
        assert (await waiting).name == "www.service"


@pytest.mark.parametrize("ending", ["[Service]\nType=oneshot\n", "[Unit]\nConditionPathExists=/missing\n"])
async def test_a_global_unit_that_ends_by_design_is_launched_once_machines_report_it(fleet, fake, ending):
    fake.prompt = False
    await fleet.apply("job.service", GLOBAL + ending)
    waiting = asyncio.create_task(fleet.wait("job.service"))
    await eventually(lambda: fake.reads > 3)
    assert not waiting.done()
    fake.settle()
    assert (await waiting).desired_state == "launched"
    assert {state.active_state for state in await fleet.states()} == {"inactive"}


@pytest.mark.parametrize(
    ("kind", "desired"),
    [("simple", "launched"), ("oneshot\nRemainAfterExit=yes", "launched"), ("oneshot", "loaded")],
)
async def test_any_other_global_unit_is_not_launched_while_it_is_inactive(fleet, fake, kind, desired):
    await fleet.apply("job.service", f"{GLOBAL}[Service]\nType={kind}\n", state="loaded")
    fake.prompt = False
    await fleet.set_state("job.service", desired)
    waiting = asyncio.create_task(fleet.wait("job.service", "launched"))
    await eventually(lambda: fake.reads > 3 or waiting.done())
    assert not waiting.done()
    waiting.cancel()


async def test_a_replacement_is_refused_for_old_names_exactly_where_fleet_refuses_a_creation(fleet, fake):
    names = ["MachineID", "MachineOf", "Conflicts", "Replaces", "Global", "X-Conflicts"]
    names += [f"X-ConditionMachine{end}" for end in ("ID", "BootID", "Of", "Metadata")]
    await fleet.apply("www.service", WWW)
    refused = set()
    for number, pair in enumerate(itertools.combinations(names, 2)):
        options = [{"section": "X-Fleet", "name": name, "value": "true"} for name in pair]
        text = "[X-Fleet]\n" + "".join(f"{name}=true\n" for name in pair)
        try:
            await fleet.request("PUT", f"/units/new{number}.service", json={"options": options})
        except FleetError:
            refused.add(pair)
            with pytest.raises(SettingsError, match=f"(?=.*{pair[0]})(?=.*{pair[1]})"):
                await fleet.apply("www.service", text, replace=True)
        else:
            assert (await fleet.apply("www.service", text, replace=True)).action == "replaced"
    assert ("X-Conflicts", "X-ConditionMachineID") in refused


async def test_of_several_endpoints_the_first_is_used(tunnel, fake, make_target, home, caplog):
    first, second = make_target(fake.serve), make_target(fake.serve, home / "a,b")
    async with Fleet(tunnel, f"http://{first.address},unix://{second.address}") as fleet:
        assert await fleet.machines()
    assert (first.total, second.total) == (1, 0)
    assert f"only the first is used: {first.address}" in caplog.text
    async with Fleet(tunnel, second.address) as fleet:
        assert await fleet.machines()


async def test_wait_says_why_it_timed_out(fleet):
    await fleet.apply("www.service", WWW + "[X-Fleet]\nMachineMetadata=region=mars")
    for timeout in (0.2, 2, 10):  # a busy machine may need longer for the first answer
        with pytest.raises(FleetError, match=r"www\.service is not") as caught:
            await fleet.wait("www.service", timeout=timeout)
        if "not answered" not in str(caught.value):
            break
    assert "no machine has taken it" in str(caught.value)


async def test_request_and_fleets_own_errors(fleet, fake):
    await fleet.request(
        "PATCH", "/machines", json=[{"op": "add", "path": f"/{SECOND}/metadata/a", "value": {"value": "b"}}]
    )
    assert (await fleet.machines())[1].metadata == {"a": "b"}
    assert (await fleet.request("GET", "/fleet/v1/discovery")).json()["version"] == "v1"
    fake.available = False
    with pytest.raises(FleetError, match="unable to communicate with etcd") as caught:
        await fleet.units()
    assert caught.value.status == 503


async def test_the_endpoint_is_optional(tunnel, monkeypatch):
    monkeypatch.setenv("FLEETCTL_ENDPOINT", "")
    assert repr(Fleet(tunnel)) == "<Fleet /var/run/fleet.sock>"  # it connects only at the first call


async def test_http_and_https_endpoints(tunnel, fake, make_target, tmp_path, monkeypatch):
    async with Fleet(tunnel, f"http://{make_target(fake.serve).address}") as fleet:
        assert len(await fleet.machines()) == 2
    authority = Authority(tmp_path)
    port = make_target(over_tls(fake.serve, authority.server_context("localhost"))).port
    values = (f"https://localhost:{port}", authority.file, *authority.issue("client"))
    for name, value in zip(("ENDPOINT", "CA_FILE", "CERT_FILE", "KEY_FILE"), values, strict=True):
        monkeypatch.setenv(f"FLEETCTL_{name}", value)
    async with Fleet(tunnel) as fleet:
        assert len(await fleet.machines()) == 2


async def test_a_reply_cut_short_is_read_again_and_a_foreign_404_is_no_missing_unit(tunnel, make_target):
    answers = [reply(b'{"machines": []}')[:-3], reply(b"{}"), reply(b"Not Found", 404)]

    async def serve(reader, writer):
        await read_request(reader)
        writer.write(answers.pop(0).replace(b"\r\n", b"\r\nConnection: close\r\n", 1))

    async with Fleet(tunnel, make_target(serve).address) as fleet:
        assert await fleet.machines() == []
        with pytest.raises(FleetError, match="Check the address"):
            await fleet.destroy("www.service")
