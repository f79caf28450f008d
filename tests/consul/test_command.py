import json
import os
import subprocess
import sys

import pytest

from tests.lab import manual
from tests.lab.command import TUNNELKIT, Running
from tests.lab.keyboard import Keyboard
from tests.lab.waiting import free_port


@pytest.fixture
def run(sshd, agent, home, monkeypatch):
    monkeypatch.chdir(home)

    def run(*words, status=0, **options):
        way = ["--via", sshd.address, *sshd.flags, "--addr", agent.address]
        done = manual.in_process("consul", *way, *words, **options)
        assert done.returncode == status, done
        return done.stderr if status else done.stdout

    return run


def test_the_manuals_examples_run(sshd, agent, home, monkeypatch):
    manual.name_jumpbox(sshd, home, monkeypatch)
    (home / "nginx").mkdir()
    (home / "nginx/a").write_text("1\n")
    (home / "web.hcl").write_text(manual.blocks("consul.md", "hcl")[0])
    places = {"consul.internal:8500": agent.address}
    assert len(manual.run_python(manual.blocks("consul.md", "python", places)[0])) == 2
    _, value, diff, synced, listed, applied, entry, instances = manual.run_commands(
        manual.blocks("consul.md", "sh", places)[0], monkeypatch
    )
    assert (value, synced, applied) == ("hello", "created  nginx/0/a\n", "service-defaults/web created\n")
    assert diff.endswith("+++ nginx/0/a\n@@ -0,0 +1 @@\n+1\nDry run: 1 to create, 0 to update, 0 to delete.\n")
    assert listed.split() == ["nginx/0/a", "nginx/1/confs/a1", "nginx/1/logo.png"]
    assert (json.loads(entry)["MeshGateway"], json.loads(instances)) == ({"Mode": "local"}, [])


def test_put_get_and_delete(run, agent):
    run("kv", "put", "k", "-", input=b"\xff\x00")
    assert os.fsencode(run("kv", "get", "k")) == b"\xff\x00"
    entry = json.loads(run("kv", "get", "k", "--json"))
    before = agent.snapshot()
    assert (entry["value"], entry["value_base64"]) == (None, "/wA=")
    assert "was not changed" in run("kv", "put", "k", "2", "--cas", 0, status=15)
    assert "+2" in run("kv", "put", "k", "2", "--dry-run")
    assert run("kv", "put", "k", "-", "--dry-run", input=b"\xff\x00") == "No changes.\n"
    flagged = run("kv", "put", "k", "-", "--dry-run", "--flags=1", input=b"\xff\x00")
    assert flagged == "Dry run: 0 to create, 1 to update, 0 to delete.\n"
    assert "was not changed" in run("kv", "delete", "k", "--dry-run", "--cas", 0, status=15)
    assert "1 to delete" in run("kv", "delete", "k", "--dry-run")
    assert "one key" in run("kv", "delete", "k", "--recurse", "--cas", 1, "--dry-run", status=2)
    assert "root" in run("kv", "delete", "/", "--recurse", status=2)
    assert agent.snapshot() == before
    run("kv", "delete", "k", "--cas", entry["modify_index"])
    assert "no key 'k'" in run("kv", "get", "k", status=15)


def test_options_may_follow_the_subcommand_but_not_a_double_dash(sshd, agent):
    way = [f"--via={sshd.address}", *sshd.flags, "--addr", agent.address]
    assert manual.in_process("consul", "kv", *way[:3], "put", "k", *way[3:], "-q", "--", "-i").returncode == 0
    assert manual.in_process("consul", "kv", "get", "k", *way).stdout == "-i"
    assert json.loads(manual.in_process("consul", "--json", *way, "kv", "ls").stdout)[0]["key"] == "k"
    for words, status, message in [
        (["kv", "ls"], 2, "--via"),
        (["kv", "ls", "--via"], 2, "--via needs a value"),
        (way, 2, "Missing command"),
        (["kv", "get", *way], 2, "`tunnelkit consul kv get --help`"),
        (["kv", "ls", *way, "--token", "x"], 2, "CONSUL_HTTP_TOKEN"),
        (["kv", "ls", *way, "--addr", f"127.0.0.1:{free_port()}"], 14, "refused"),
    ]:
        done = manual.in_process("consul", *words)
        assert (done.returncode, message in done.stderr) == (status, True), done


def test_sync_takes_a_whole_folder_or_nothing(run, agent, home):
    for name in ("d/a/b", "d/.hidden", "d/.git/HEAD", "elsewhere/c"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(b"")
    (home / "d/link").symlink_to("../elsewhere")
    assert "'d/link' is a link that leads out" in run("kv", "sync", "p", "d", status=2)
    created = json.loads(run("kv", "sync", "p", "d", "--json", "--include=link"))["created"]
    assert created == ["p/.hidden", "p/a/b", "p/link/c"]
    before = agent.snapshot()
    assert run("kv", "sync", "p", "d", "--include=link") == "No changes.\n"

    (home / "empty").mkdir()
    assert "--allow-empty" in run("kv", "sync", "p", "empty", status=2)
    assert "Cannot list 'typo'" in run("kv", "sync", "p", "typo", "--allow-empty", status=2)
    for destination, message in (("nowhere", "broken link"), (".", "circle")):
        (home / "d/bad").symlink_to(destination)
        assert message in run("kv", "sync", "p", "d", status=2)
        (home / "d/bad").unlink()
    assert agent.snapshot() == before
    assert run("kv", "sync", "p", "empty", "--allow-empty").count("deleted") == 3


def test_config_files_are_all_checked_and_then_applied_in_order(run, agent, home):
    (home / "a.json").write_text('{"Kind": "service-router", "Name": "web"}', "utf-16")
    (home / "b.json").write_text('[{"kind": "service-defaults", "name": "web",\r\n"protocol": "http"}]', "utf-8-sig")
    for text, status, message in [
        ('Kind = "service-defaults"', 2, "'c.json', line 1: A config entry needs a Name"),
        ('// web\n{"kind": "mesh"}', 2, "line 2: JSON cannot have comments"),
        ("[1]", 2, "'c.json': Each item of the list must be an object"),
        (
            '{"kind": "service-router", "name": "WEB"}',
            2,
            "'c.json': service-router/WEB is given twice. The other is in 'a.json'",
        ),
        ('{"kind": "proxy-defaults",}', 2, "line 1"),
        ('{"kind": "service-defaults", "name": "a", "name": "b"}', 2, "'c.json': The key 'name' is given twice"),
        ('{"kind": "proxy-defaults", "name": "web"}', 2, "'c.json': proxy-defaults must be named 'global'"),
        ('{"kind": "service-splitter", "name": "web", "splitz": []}', 15, "'c.json': Consul answered"),
    ]:
        (home / "c.json").write_text(text)
        assert message in run("config", "apply", "a.json", "b.json", "c.json", status=status)
    assert '+  "Protocol": "http"' in run("config", "apply", "a.json", "b.json", "--dry-run")
    assert agent.snapshot() == {}

    assert run("config", "apply", "a.json", "b.json") == "service-defaults/web created\nservice-router/web created\n"
    listed = run("config", "ls", "--json").encode()
    assert [each["action"] for each in json.loads(run("config", "apply", "-", "--json", input=listed))] == [
        "unchanged"
    ] * 2
    assert "would be deleted" in run("config", "delete", "service-router", "web", "--dry-run")
    assert run("config", "delete", "service-router", "web") == "service-router/web deleted\n"
    assert run("config", "ls").split() == ["service-defaults", "web"]


def test_config_apply_takes_the_hcl_and_json_files_of_a_folder(run, home):
    (home / "d/sub").mkdir(parents=True)
    (home / "d/.old").mkdir()
    for name in ("README.md", "a.hcl~", ".a.hcl", ".old/a.hcl"):
        (home / "d" / name).write_text("not an entry")
    (home / "d/.#a.hcl").symlink_to("an editor's lock")
    assert "'d' holds no .hcl or .json file" in run("config", "apply", "d", status=2)
    (home / "d/a.hcl").write_text('Kind = "service-router"\nName = "web"\n')
    (home / "d/sub/B.JSON").write_text('{"kind": "service-defaults", "name": "web", "protocol": "http"}')
    assert run("config", "apply", "d") == "service-defaults/web created\nservice-router/web created\n"


def test_put_takes_a_file_only_with_its_flag(run, home, caplog):
    (home / "logo").write_bytes(b"\xff\r\n")
    run("kv", "put", "k", "--from-file", "logo")
    assert os.fsencode(run("kv", "get", "k", "--json")).count(b'"/w0K"') == 1
    for value, warnings in (("@nobody", 0), ("@logo", 1)):
        run("kv", "put", "k", value)
        assert (run("kv", "get", "k"), caplog.text.count("--from-file")) == (value, warnings)
    assert "Cannot read 'typo'" in run("kv", "put", "k", "--from-file", "typo", status=2)
    for words in ([], ["1", "--from-file", "logo"]):
        assert "either a VALUE or --from-file" in run("kv", "put", "k", *words, status=2)


def test_sync_neither_reads_nor_deletes_what_is_excluded(run, agent, home):
    (home / "d/cache").mkdir(parents=True)
    for name in ("a.conf", ".env", ".env.example", ".a.conf.swp"):
        (home / "d" / name).write_text("SECRET=1")
    (home / "d/cache/broken").symlink_to("nowhere")
    for key in ("p/.env", "p/cache/x", "p/gone"):
        agent.call("PUT", f"kv/{key}", b"theirs")
    before = agent.snapshot()
    changes = json.loads(run("kv", "sync", "p", "d", "--json", "--exclude", ".*", "--exclude=cache/"))
    assert changes == {"created": ["p/a.conf"], "updated": [], "deleted": ["p/gone"], "dry_run": False}
    assert all(agent.snapshot()[key] == before[key] for key in ("p/.env", "p/cache/x"))
    assert "--allow-empty" in run("kv", "sync", "p", "d", "--exclude", "*", status=2)
    assert "would fit nothing" in run("kv", "sync", "p", "d", "--exclude", "./.env", status=2)


def test_a_long_sync_shows_progress_only_on_a_terminal(sshd, agent, home):
    (home / "d").mkdir()
    for number in range(150):
        (home / f"d/{number}").touch()
    words = ["consul", "--via", sshd.address, *sshd.flags, "--addr", agent.address, "kv", "sync"]
    with Keyboard(TUNNELKIT, *words, "p", home / "d") as keyboard:
        assert keyboard.wait() == 0
    assert "64/150" in keyboard.screen and "128/150" in keyboard.screen
    assert manual.in_process(*words, "q", home / "d").stderr == ""


def test_services_and_instances_as_tables(run, agent):
    service = {"Service": "web", "Tags": ["v2", "blue"]}
    agent.call("PUT", "catalog/register", {"Node": "n2", "Address": "192.0.2.2", "Service": service})
    listed, printed = json.loads(run("services", "--json")), run("services")
    agent.call("PUT", "catalog/deregister", {"Node": "n2"})
    assert listed == {"consul": [], "web": ["blue", "v2"]}
    assert printed == "SERVICE  TAGS\nconsul\nweb      blue,v2\n"
    assert run("instances", "consul").split()[:4] == ["ADDRESS", "NODE", "ID", "TAGS"]


def test_watch_prints_each_change_and_stops_cleanly(sshd, agent):
    agent.call("PUT", "kv/p/a", b"1")
    way = ["--via", sshd.address, *sshd.flags, "--addr", agent.address]
    with Running("consul", *way, "kv", "watch", "p", "--recurse", "--json") as watch:
        assert watch.ready()["value"] == "1"
        agent.call("PUT", "kv/p/b", b"2")
        assert watch.ready()["key"] == "p/b"
        agent.call("DELETE", "kv/p/a")
        assert watch.ready() == {"key": "p/a", "exists": False}
        watch.terminate()
        assert (watch.wait(), watch.log) == (0, "")


def test_help_loads_neither_ssh_nor_http():
    program = "import sys, tunnelkit_cli.main as m; m.build(); print({'asyncssh', 'httpx2'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
