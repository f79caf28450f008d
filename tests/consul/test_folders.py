"""What may be uploaded from a folder."""

import pytest

from tests.lab import command
from tunnelkit import SettingsError
from tunnelkit_cli.consul.folders import Upload

ENTRY = 'Kind = "service-defaults"\nName = "web"\n'


@pytest.fixture
def put(home, monkeypatch):
    """Make a file, or with `to` a link, under HOME, which is also the current folder."""
    monkeypatch.chdir(home)

    def put(name, text="hunter2", to=None):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).symlink_to(to) if to else (home / name).write_text(text)

    return put


@pytest.fixture
def run(sshd, agent):
    def run(*words, status=0):
        done = command.tunnelkit("consul", "--via", sshd.address, *sshd.flags, "--addr", agent.address, *words)
        assert done.returncode == status, done
        return done.stdout + done.stderr

    return run


def refusal(*include, exclude=()):
    with pytest.raises(SettingsError) as caught:
        Upload("d", list(exclude), list(include))
    return str(caught.value)


def test_a_sync_names_every_secret_and_changes_nothing_until_told_what_to_do(run, put, agent, home):
    put(".ssh/id_ed25519")
    put("d/a.conf", "1")
    put("d/.env")
    put("d/deploy", to=home / ".ssh/id_ed25519")
    agent.call("PUT", "kv/p/old", b"")
    before = agent.snapshot()
    for flags in ([], ["--dry-run"]):
        said = run("kv", "sync", "p", "d", *flags, status=2)
        assert "'d/.env'" in said and "'d/deploy'" in said and "--include" in said and "hunter2" not in said
    assert agent.snapshot() == before
    run("kv", "sync", "p", "d", "--include", ".env", "--exclude", "deploy")
    assert sorted(agent.snapshot()) == ["p/.env", "p/a.conf"]


def test_a_mounted_config_map_is_synced_and_applied_once(run, put, agent):
    put("d/..2026_01_31/web.hcl", ENTRY)
    put("d/..2026_01_31/sub/a", "1")
    put("d/..data", to="..2026_01_31")
    put("d/web.hcl", to="..data/web.hcl")
    put("d/sub", to="..data/sub")
    put("mount", to="d")
    run("kv", "sync", "p", "mount/")
    run("config", "apply", "mount")
    assert sorted(agent.snapshot()) == ["p/sub/a", "p/web.hcl", "service-defaults:web"]


def test_config_apply_refuses_a_link_out_of_its_folder_too(run, put, agent):
    put("web.hcl", ENTRY)
    put("d/web.hcl", to="../web.hcl")
    put("d/notes.txt", to="../web.hcl")
    assert "'d/web.hcl' is a link" in run("config", "apply", "d", status=2)
    assert "holds no" in run("config", "apply", "d", "--exclude", "web.hcl", status=2)
    assert agent.snapshot() == {}
    assert run("config", "apply", "d", "--include", "*.hcl") == "service-defaults/web created\n"


SECRETS = [".env", ".env.local", ".env~", "#.env#", "a/PROD.ENV", "id_rsa.bak", ".aws/config", "a/terraform.tfstate"]


@pytest.mark.parametrize("name", [*SECRETS, ".ssh/key.pub", ".docker/config.json", ".git-credentials", "a.key"])
def test_a_secret_is_known_by_its_name(put, name):
    put(f"d/{name}")
    assert f"'d/{name}' looks like a secret" in refusal()
    assert Upload("d", [], [f"/{name}"]).files == {name: b"hunter2"}
    assert Upload("d", [f"/{name}"], ["*"]).files == {}


def test_a_private_key_is_known_under_any_name(put, sshd):
    key = sshd.key.read_text()
    put("d/tls/site.pem", f"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n{key}")
    put("d/account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----\\nAAAA"}')
    assert refusal().count("holds a private key") == 2
    assert len(Upload("d", [], ["tls/", "*.json"]).files) == 2


def test_look_alikes_are_sent(put):
    names = [".env.example", "app.env.sample", "env", "environment.conf", ".envoy", "id_rsa.pub", "api.keys", "..a"]
    for name in names:
        put(f"d/{name}", "Keep your private key safe.\n-----BEGIN PUBLIC KEY-----\n")
    assert sorted(Upload("d", [], []).files) == sorted(names)


def test_a_link_is_judged_by_where_it_ends(put, home):
    for name in ("d/a", "d/.env", "d/.git/config", "d2/a"):
        put(name)
    put("d/absolute", to=home / "d/a")
    put("d/round", to="../d/a")
    assert sorted(Upload("d", [".env"], []).files) == ["a", "absolute", "round"]
    for name, to in {"env": ".env", "git": ".git", "sibling": "../d2/a", "chain": "sibling", "up": ".."}.items():
        put(f"d/{name}", to=to)
        assert f"'d/{name}" in refusal(exclude=[".env"])


def test_including_a_link_does_not_include_the_secrets_or_links_behind_it(put):
    for name in ("shared/a", "shared/.env", "other"):
        put(name)
    put("shared/b", to="a")
    put("shared/c", to="../other")
    put("d/link", to="../shared")
    said = refusal("link")
    assert "'d/link/.env'" in said and "'d/link/c'" in said and "link/b" not in said
    assert len(Upload("d", [], ["link", "link/*"]).files) == 4


def test_a_flood_of_refusals_is_counted(put):
    for number in range(25):
        put(f"d/{number}.env")
    assert "and 5 more" in refusal()


def test_a_folder_of_credentials_is_known_under_another_name(put):
    put(".aws/credentials")
    put("d", to=".aws")
    assert "'d/credentials' looks like a secret" in refusal()
    put("e/cloud", to="../.aws")
    with pytest.raises(SettingsError, match="'e/cloud/credentials' looks like a secret"):
        Upload("e", [], ["cloud"])
    put(".config/prod.env/a")
    assert list(Upload(".config/prod.env", [], []).files) == ["a"]


@pytest.mark.parametrize("name", [".env", ".a.conf.swp", "a "])
async def test_a_mapping_is_sent_as_given_and_an_odd_name_is_pointed_out_once(consul, caplog, name):
    assert (await consul.kv.sync("p", {name: "1", "plain": "2"})).created == sorted([f"p/{name}", "p/plain"])
    await consul.kv.sync("p", {name: "1"})
    assert caplog.text.count(f"writes 1 key(s) such as 'p/{name}'") == 1
