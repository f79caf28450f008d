"""What `ssh -G` cannot show: expansion, files, refusals, limits and messages."""

import errno
import os
import pwd
import re
import traceback

import pytest

from tests.lab.ssh_config import spelt_forwards
from tunnelkit.errors import SettingsError
from tunnelkit.model import account
from tunnelkit.ssh.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config import match_exec, syntax, system
from tunnelkit.ssh.ssh_config.forwards import permits_remote_open
from tunnelkit.ssh.ssh_config.resolver import resolve


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", "/bin/sh")
    monkeypatch.setenv("SSH_AUTH_SOCK", "/agent")
    monkeypatch.setattr(system, "SYSTEM_FILE", str(tmp_path / "etc/ssh_config"))
    return tmp_path


@pytest.fixture
def write(home):
    def write(name, text, mode=0o600):
        path = home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        path.chmod(mode)
        return str(path)

    return write


@pytest.fixture
def read(write):
    return lambda text, host="h", **given: resolve(host, file=write("config", text), **given)


@pytest.fixture
def nobody(monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    for name in ("HOME", "USER", "LOGNAME"):
        monkeypatch.delenv(name, raising=False)


def test_defaults(home):
    config = resolve("H")
    assert (config.hostname, config.user, config.port) == ("h", account.local_user(), 22)
    assert config.user_known_hosts_files == (f"{home}/.ssh/known_hosts", f"{home}/.ssh/known_hosts2")
    assert config.global_known_hosts_files == ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
    assert config.preferred_authentications == ("publickey", "keyboard-interactive", "password")
    assert (config.identity_files, config.identity_agent, config.origins) == ((), "/agent", {})


def test_order_and_origins(write):
    user = write(".ssh/config", "\nPort 1\nUser a")
    shared = write("etc/ssh_config", "Port 2\nCompression yes\nBatchMode no")
    config = resolve("h", options=["BatchMode=yes"], user="b")
    assert (config.port, config.compression, config.batch_mode, config.user) == (1, True, True, "b")
    assert config.origins == {"port": f"{user}:2", "compression": f"{shared}:2", "batchmode": "-o"}
    assert resolve("h", file="none").origins == {}
    assert not resolve("h", file="~/.ssh/config").compression


def test_jump_none_is_a_direct_connection(read):
    for text in ("ProxyJump j", "ProxyCommand x"):
        config = read(text, jump="none")
        assert (config.proxy_jump, config.proxy_command) == ((), None)


@pytest.mark.parametrize(
    ("text", "attribute", "expected"),
    [
        ("ProxyCommand V=1 nc %h %p 2>/dev/null | ${x} %%p", "proxy_command", "V=1 nc h 22 2>/dev/null | ${x} %p"),
        ("ProxyJump ssh://u@j:2,%r@%h.gw\nUser me", "proxy_jump", ("ssh://u@j:2", "me@h.gw")),
        ("ProxyJump %r@j\nUser a,b", "proxy_jump", ("a,b@j",)),
        ("ProxyJump ssh://a%40b@j:2/", "proxy_jump", ("ssh://a%40b@j:2",)),
        ("ProxyJump j more words", "proxy_jump", ("j",)),
        ("PermitRemoteOpen a:http [::1]:*", "permit_remote_open", ("a:80", "[::1]:*")),
        ("PermitRemoteOpen NONE", "permit_remote_open", ("none",)),
        ("SessionType subsystem", "session_type", "subsystem"),
        ("User ann%corp", "user", "ann%corp"),
        ("IdentityFile /missing\nIdentityFile /x.pub", "identity_files", ("/missing", "/x.pub")),
        ("IdentityFile /%k-%j\nProxyJump a,u@[::1]:2\nHostKeyAlias K", "identity_files", ("/k-::1",)),
        ("IdentityFile none", "identity_files", ("none",)),
        ("IdentityFile none\nIdentityFile /a", "identity_files", ("/a",)),
        ("IdentityAgent SSH_AUTH_SOCK", "identity_agent", "/agent"),
        ("IdentityAgent $OTHER", "identity_agent", "/other%h"),
        ("IdentityAgent ${OTHER}/%h", "identity_agent", "/other%h/h"),
        ("IdentityAgent $TUNNELKIT_NOT_SET", "identity_agent", None),
        ("IdentityAgent none", "identity_agent", None),
        ("ForwardAgent $OTHER", "forward_agent_path", "/other%h"),
        ("ForwardAgent $OTHER", "forward_agent", True),
        ("ForwardAgent $TUNNELKIT_NOT_SET", "forward_agent", False),
        ("ForwardAgent no\nForwardAgent /a", "forward_agent", False),
        ("GlobalKnownHostsFile none", "global_known_hosts_files", ()),
        ("RevokedHostKeys /%h", "revoked_host_keys", "/h"),
        ("ConnectTimeout 0", "connect_timeout", None),
        ("ServerAliveInterval 0", "server_alive_interval", 0),
        ("PubkeyAcceptedKeyTypes +ssh-rsa", "algorithms", {"PubkeyAcceptedAlgorithms": "+ssh-rsa"}),
        ("Tag t\nMatch tagged t sessiontype none version OpenSSH_*\nPort 1", "port", 1),
    ],
)
def test_values(read, monkeypatch, text, attribute, expected):
    monkeypatch.setenv("OTHER", "/other%h")
    assert getattr(read(text), attribute) == expected


@pytest.mark.parametrize(
    ("text", "kind", "expected"),
    [
        ("LocalForward [/a:b] /c\\:d", "local", ("[/a:b]:[/c:d]",)),
        ("LocalForward 80 c/d:1", "local", ("80:[c/d]:1",)),
        ("RemoteForward :80\nRemoteForward *:80\nRemoteForward 81", "reverse", ("*:80", "81")),
    ],
)
def test_forwards(read, text, kind, expected):
    assert spelt_forwards(read(text), kind) == expected


def test_home_is_expanded(read, home):
    config = read("IdentityFile ~/a\nCertificateFile %d/b\nGlobalKnownHostsFile ~/c")
    paths = config.identity_files + config.certificate_files + config.global_known_hosts_files
    assert paths == (f"{home}/a", f"{home}/b", f"{home}/c")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_as_editors_save_it(read, encoding, newline):
    assert read(newline.join(["Host h", "# café", "Port 1"]).encode(encoding)).port == 1


def test_damaged_utf16_is_named(read):
    with pytest.raises(SettingsError, match="config: the file is damaged"):
        read("Port 1".encode("utf-16")[:-1])


def fail_on(monkeypatch, function, path, number):
    """Make one function of the standard library fail for one path."""
    module, name = function.split(".")
    real = getattr(__import__(module), name)

    def failing(given, *arguments, **keywords):
        if given == path:
            raise OSError(number, os.strerror(number))
        return real(given, *arguments, **keywords)

    monkeypatch.setattr(function, failing)


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.ESTALE])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("builtins.open", ".ssh/config"),
        ("builtins.open", "etc/ssh_config"),
        ("builtins.open", ".ssh/d/more"),
        ("os.stat", ".ssh/d/more"),
        ("os.listdir", ".ssh/d"),
    ],
)
def test_a_file_that_cannot_be_read_just_now_is_named(write, home, monkeypatch, function, name, number):
    write(".ssh/config", "Include d/*")
    write(".ssh/d/more", "Port 1")
    write("etc/ssh_config", "")
    fail_on(monkeypatch, function, str(home / name), number)
    with pytest.raises(SettingsError, match=re.escape(f"{home / name} just now")) as caught:
        resolve("h")
    assert caught.value.__cause__.errno == number


def test_a_default_file_that_is_forbidden_is_empty(write, monkeypatch):
    fail_on(monkeypatch, "builtins.open", write(".ssh/config", "Port 1"), errno.EACCES)
    assert resolve("h").port == 22


def test_include_matches_folders_and_skips_hidden_files(read, write):
    write(".ssh/a/.hidden", "Port 1")
    write(".ssh/b/shown", "Port 2")
    assert read("Include [ab]/*").port == 2
    assert read("Include ?/.*").port == 1


def test_include_is_sorted_and_expands_tokens_at_the_end(read, write):
    write(".ssh/d/20-team.conf", "User team")
    write(".ssh/d/10-prod.conf", "User prod\nProxyCommand nc %h %p %%h\nHost other")
    config = read("Include d/*.conf missing\nHostName real\nPort 2222")
    assert (config.user, config.proxy_command) == ("prod", "nc real 2222 %h")


def test_include_in_a_block_that_does_not_apply(read, write, home):
    write(".ssh/more", f'Host *\nPort 1\nMatch exec "touch {home}/ran"')
    assert read("Host other\nInclude more").port == 22
    assert not (home / "ran").exists()


def test_include_skips_what_is_not_a_file(read, home):
    os.mkfifo(home / "fifo")
    assert read("Include ~/fifo ~\nPort 1").port == 1


def test_limits(read, write, monkeypatch):
    write(".ssh/loop", "Include loop")
    with pytest.raises(SettingsError, match="loop:1: Include is nested"):
        read("Include loop")
    with pytest.raises(SettingsError, match="config:1: the line is longer"):
        read("User " + "a" * syntax.MAX_LINE)
    with pytest.raises(SettingsError, match="over 4 MiB"):
        read("\n" * (syntax.MAX_BYTES + 1))
    write(".ssh/empty", "")
    with pytest.raises(SettingsError, match="more than 1000 files"):
        read("Include" + " empty" * (syntax.MAX_FILES + 1))


def test_a_file_that_others_can_write(read, write):
    path = write(".ssh/config", "Port 1", 0o666)
    for attempt in (lambda: resolve("h"), lambda: read("Include config")):
        with pytest.raises(SettingsError, match="chmod go-w"):
            attempt()
    assert resolve("h", file=path).port == 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_group_may_write_only_if_it_is_the_owner_alone(write, monkeypatch, shared):
    status = os.stat(write(".ssh/config", "Port 1", 0o660))
    uids = [status.st_uid, status.st_uid + 1][: 1 + shared]
    users = [pwd.struct_passwd(("u", "", uid, status.st_gid, "", "", "")) for uid in uids]
    monkeypatch.setattr(pwd, "getpwall", lambda: users)
    monkeypatch.setattr("grp.getgrgid", lambda gid: type("Group", (), {"gr_mem": []}))
    if shared:
        with pytest.raises(SettingsError, match="chmod go-w"):
            resolve("h")
    else:
        assert resolve("h").port == 1


STOCK = {
    "debian": "Host *\n  SendEnv LANG LC_*\n  HashKnownHosts yes\n  GSSAPIAuthentication yes\n"
    "Host unix/* vsock/*\n  ProxyCommand /usr/lib/proxy %h %p\n  ProxyUseFdpass yes\n  CheckHostIP no",
    "rhel": "Match final all\n  GSSAPIKexAlgorithms gss-curve25519-sha256-\n  Ciphers aes256-ctr,made-up\n"
    "  PubkeyAcceptedKeyTypes ssh-ed25519\n  RSAMinSize 2048\n  ForwardX11Trusted yes\n  GSSAPIKeyExchange no",
    "macos": "Host *\n  SendEnv LANG LC_*\n  UseKeychain yes\n  AddKeysToAgent yes\n  AppleMultipath no\n"
    "  SecurityKeyProvider /usr/lib/provider.dylib\n  XAuthLocation /opt/X11/bin/xauth",
}


@pytest.mark.parametrize("name", STOCK)
def test_stock_configs(write, name):
    write("etc/ssh_config", "Include ssh_config.d/*.conf")
    write("etc/ssh_config.d/50-vendor.conf", STOCK[name])
    config = resolve("h")
    assert (config.hash_known_hosts, config.required_rsa_size) == (name == "debian", 2048 if name == "rhel" else 1024)


@pytest.mark.parametrize(
    ("text", "way_out"),
    [
        ("Tunnel yes", "Tunnel no"),
        ("Tunnel ethernet", "ClearAllForwardings yes"),
        ("RefuseConnection retired", None),
    ],
)
def test_refused_only_where_it_takes_effect(read, text, way_out):
    with pytest.raises(SettingsError, match=f"config:2: {text.split()[0]} applies to h"):
        read(f"Host h\n{text}")
    read(f"Host other\n{text}")
    if way_out:
        read(text, options=[way_out])


@pytest.mark.parametrize(
    ("entries", "host", "port", "expected"),
    [
        ("any", "a", 1, True),
        ("none", "none", 1, False),
        ("a:1 b:2", "b", 2, True),
        ("a:1 b:2", "a", 2, False),
        ("a:1", "A", 1, False),
        ("a:*", "a", 9, True),
        ("*:ssh", "b", 22, True),
        ("*.example:1", "a.example", 1, False),
        ("[::1]:1", "::1", 1, True),
        ("localhost:1", "127.0.0.1", 1, False),
    ],
)
def test_permits_remote_open(read, entries, host, port, expected):
    assert permits_remote_open(read(f"PermitRemoteOpen {entries}").permit_remote_open, host, port) == expected


def test_known_hosts_command_expands_once(read, monkeypatch):
    monkeypatch.setenv("OTHER", "%H ${HOME}")
    command = read("KnownHostsCommand /%h ${OTHER} %r %%H %H %t", user="%K").known_hosts_command
    arguments = command.arguments(reason="ORDER", host="%I", key_type="", key_base64="", fingerprint="")
    assert arguments == ["/%h", "%H ${HOME}", "%K", "%H", "%I", "NONE"]


def test_known_hosts_command_is_not_sought_in_path(read, caplog):
    assert read("KnownHostsCommand cat /keys").known_hosts_command is None
    assert "config:1: KnownHostsCommand is not run" in caplog.text


@pytest.mark.parametrize("argument", ["%z", "%", "${TUNNELKIT_NOT_SET}"])
def test_a_bad_known_hosts_command_fails_before_connecting(read, argument):
    with pytest.raises(SettingsError, match="config:1: KnownHostsCommand"):
        read(f"KnownHostsCommand /keys {argument}")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": ["IdentityFiel x"]}, "-o: unknown keyword 'identityfiel'. Did you mean IdentityFile?"),
        ({"options": ["Include x"]}, "-o: Include works only in a file"),
        ({"port": 0}, "-p: Port needs a port"),
        ({"jump": "a,,b"}, "-J: ProxyJump needs hops"),
        ({"jump": "-oProxyCommand=x"}, "-J: ProxyJump needs hops"),
        ({"jump": "ssh://-u@j"}, "-J: ProxyJump needs hops"),
        ({"user": "a\nb"}, "-l: User is not a usable name"),
        ({"file": "~/missing"}, "~/missing: No such file"),
    ],
)
def test_messages(given, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        resolve("h", **given)


SECRET = "c2VjcmV0TWFya2Vy"


@pytest.mark.parametrize(
    "text",
    [f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n", f"{SECRET}\n", f"{SECRET}==", f"Port {SECRET}", f'"{SECRET}'],
)
def test_a_key_is_never_echoed(read, text):
    for attempt in (lambda: read(text), lambda: resolve("h", file=text + "\n"), lambda: resolve("h", options=[text])):
        with pytest.raises(SettingsError) as caught:
            attempt()
        assert SECRET.lower() not in "".join(traceback.format_exception(caught.value)).lower()


@pytest.mark.parametrize("name", ["a;b", "$(a)", "`a`", "a b", "a\nb", "-a", "a'b", 'a"b', "a|b", "a\\", "a*", "~a"])
def test_odd_names_never_reach_a_shell(read, monkeypatch, name):
    monkeypatch.setattr(match_exec, "run", lambda command: pytest.fail(f"ran {command}"))
    for line in (
        "ProxyCommand nc {}",
        'Match exec "echo {}"',
        "RemoteCommand echo {}",
        'KnownHostsCommand /bin/sh -c "k {}"',
    ):
        for token, given in (("%h", {"host": name}), ("%n", {"host": name}), ("%r", {"user": name})):
            with pytest.raises(SettingsError, match=r"to a shell|not a usable name"):
                read(line.format(token), **given)


@pytest.mark.parametrize("name", ["DOMAIN\\me", "me@realm", "First Last", "100%"])
def test_login_names_that_no_shell_sees(read, name):
    assert read("ProxyCommand nc %h %p\nMatch exec true", user=name).user == name


def test_match_exec_gets_no_secrets_and_no_input(read, monkeypatch):
    monkeypatch.setenv("TUNNELKIT_PASSWORD", "x")
    monkeypatch.setenv("TUNNELKIT_KEY_PASSPHRASE", "x")
    assert read('Match exec "test -z $TUNNELKIT_PASSWORD$TUNNELKIT_KEY_PASSPHRASE && ! read x"\nPort 1').port == 1


def test_match_exec_has_a_time_limit(read, monkeypatch):
    monkeypatch.setattr(match_exec, "EXEC_TIMEOUT", 0.05)
    with pytest.raises(SettingsError, match="config:1: Match exec did not finish"):
        read('Match exec "sleep 60; true"')


def test_an_account_with_no_name_and_no_home(read, nobody, monkeypatch):
    assert (account.local_user(), account.home(), account.expand_home("~/a")) == (None, None, "~/a")
    assert resolve("h", user="u").user_known_hosts_files == ()
    assert read("Include more\nMatch localuser x\nPort 1", user="u").port == 22
    with pytest.raises(SettingsError, match="user@host"):
        resolve("h")
    with pytest.raises(SettingsError, match="config:1: IdentityFile uses %d"):
        read("IdentityFile %d/k", user="u")
    monkeypatch.setenv("LOGNAME", "me")
    assert resolve("h").user == "me"


def test_expand_home(monkeypatch):
    monkeypatch.setenv("HOME", "/")
    paths = ["~", "~/a", "a/~", "~no-such-user/a", "~\0"]
    assert list(map(account.expand_home, paths)) == ["/", "/a", *paths[2:]]


@pytest.mark.parametrize(
    ("spec", "expected"),
    [(None, "a1 b"), ("+a*", "a1 b a2"), ("-a*", "b"), ("^b,a2", "b a2 a1"), ("b,x,a?", "b a1 a2"), ("x", "")],
)
def test_select_algorithms(spec, expected):
    assert select_algorithms(spec, ["a1", "gone", "b"], ["a1", "a2", "b"]) == expected.split()
