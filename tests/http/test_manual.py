from tests.lab import manual
from tests.lab.target import web


def test_the_examples_run(sshd, make_target, home, monkeypatch):
    manual.name_jumpbox(sshd, home, monkeypatch)
    places = {"grafana.internal:3000": make_target(web), "/var/run/docker.sock": make_target(web, home / "s")}
    examples = manual.blocks("http.md", "python", {shown: target.address for shown, target in places.items()})
    assert [manual.run_python(example) for example in examples] == [["200", "hello"]]
