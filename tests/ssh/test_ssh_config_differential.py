"""The resolver against `ssh -G`, of the system's OpenSSH and of the newest."""

import os
import random
import re
import subprocess

import pytest

from tests.lab.programs import need, need_newest_openssh
from tests.lab.ssh_config import spelt_forwards
from tunnelkit.errors import SettingsError
from tunnelkit.model.account import local_user
from tunnelkit.ssh.algorithms import select_algorithms
from tunnelkit.ssh.ssh_config.resolver import resolve

FLAGS = {
    "identitiesonly": "identities_only",
    "compression": "compression",
    "batchmode": "batch_mode",
    "hashknownhosts": "hash_known_hosts",
    "checkhostip": "check_host_ip",
    "proxyusefdpass": "proxy_use_fdpass",
    "nohostauthenticationforlocalhost": "no_host_authentication_for_localhost",
    "verifyhostkeydns": "verify_host_key_dns",
    "gatewayports": "gateway_ports",
    "exitonforwardfailure": "exit_on_forward_failure",
    "clearallforwardings": "clear_all_forwardings",
    "forkafterauthentication": "fork_after_authentication",
    "stdinnull": "stdin_null",
}
# Defaults differ between builds of ssh, so every config ends with these.
TAIL = "\nHost *\nServerAliveInterval 7\nServerAliveCountMax 3\nIdentityFile /last\nUserKnownHostsFile /known\n"


@pytest.fixture(params=[need, need_newest_openssh], ids=["system", "newest"])
def ssh_version(request, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(request.param("ssh")) + os.pathsep + os.environ["PATH"])
    banner = subprocess.run(["ssh", "-V"], capture_output=True, text=True).stderr
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", banner).groups()))


def ask_ssh(path, host, *arguments, command=None):
    session = ["-N", host] if command is None else [host, *command.split()]
    done = subprocess.run(["ssh", "-G", "-F", path, *arguments, *session], capture_output=True, text=True)
    if done.returncode:
        return None
    said = {}
    for line in done.stdout.splitlines():
        keyword, _, value = line.partition(" ")
        said.setdefault(keyword, []).append(value)
    return said


def view_of_ssh(said):
    def one(keyword, default=None):
        return said.get(keyword, [default])[0]

    def forwards(keyword):
        specs = (spec.replace(" [socks]:0", "").replace(" ", ":") for spec in said.get(keyword, ()))
        specs = (re.sub(r"^\[\]", "*", spec) for spec in specs)
        return tuple(re.sub(r"\[([^:/\]]+)\]", r"\1", spec) for spec in specs)

    def on(keyword):
        return one(keyword) not in ("no", "false")

    switches = {
        "gssapi-with-mic": one("gssapiauthentication") == "yes",
        "publickey": on("pubkeyauthentication"),
        "keyboard-interactive": on("kbdinteractiveauthentication"),
        "password": on("passwordauthentication"),
    }
    size, time = map(int, one("rekeylimit").split())
    return {attribute: on(keyword) for keyword, attribute in FLAGS.items()} | {
        "hostname": one("hostname").encode().lower().decode(),
        "user": one("user"),
        "port": int(one("port")),
        "identity_files": tuple(said["identityfile"]),
        "certificate_files": tuple(said.get("certificatefile", ())),
        "proxy_jump": tuple(one("proxyjump").split(",")) if one("proxyjump") else (),
        "proxy_command": one("proxycommand"),
        "local": forwards("localforward"),
        "reverse": forwards("remoteforward"),
        # `ssh -G` also lists a local forward to a socket as a dynamic one.
        "socks": tuple(
            spec
            for spec in forwards("dynamicforward")
            if not any(local.startswith(f"{spec}:") for local in forwards("localforward"))
        ),
        "forward_agent_path": None if one("forwardagent") in ("yes", "no") else one("forwardagent"),
        "server_alive_interval": int(one("serveraliveinterval")),
        "server_alive_count_max": int(one("serveralivecountmax")),
        "connect_timeout": int(one("connecttimeout").replace("none", "0")) or None,
        "address_family": one("addressfamily"),
        "bind_address": one("bindaddress"),
        "rekey_bytes": size or None,
        "rekey_seconds": time or None,
        "preferred_authentications": tuple(
            name for name in one("preferredauthentications", ",".join(switches)).split(",") if switches.get(name)
        ),
        "strict_host_key_checking": {"true": "yes", "false": "no"}.get(*[one("stricthostkeychecking")] * 2),
        "user_known_hosts_files": tuple(name for name in one("userknownhostsfile").split() if name != "none"),
        "host_key_alias": one("hostkeyalias"),
        "bind_interface": one("bindinterface"),
        "permit_remote_open": tuple(one("permitremoteopen").split()),
        "control_master": on("controlmaster"),
        "control_path": one("controlpath"),
        "remote_command": one("remotecommand"),
        "connection_attempts": int(one("connectionattempts")),
        "number_of_password_prompts": int(one("numberofpasswordprompts")),
    }


@pytest.fixture
def agree(tmp_path, ssh_version):
    """Check that ssh and the resolver say the same of a config, or both reject it. Gives whether they accepted it."""

    def check(text, host="h", arguments=(), **given):
        path = tmp_path / "config"
        path.write_text(text + TAIL)
        said = ask_ssh(path, host, *arguments, command=given.get("command"))
        if said is None:
            with pytest.raises(SettingsError):
                resolve(host, file=str(path), **given)
            return False
        config = resolve(host, file=str(path), **given)
        expected = view_of_ssh(said)
        actual = {kind: spelt_forwards(config, kind) for kind in ("local", "reverse", "socks")}
        actual |= {name: getattr(config, name) for name in expected if name not in actual}
        actual["strict_host_key_checking"] = config.strict_host_key_checking or "ask"
        assert actual == expected, f"{host}\n{text}"
        assert (config.known_hosts_command is not None) == ("knownhostscommand" in said)
        if given.get("command") is not None:  # Otherwise -N overrides these two.
            assert [{"yes": "true", "no": "false"}.get(config.request_tty, config.request_tty)] == said["requesttty"]
            assert [config.session_type] == said["sessiontype"]
        if not config.forward_agent_path:
            assert config.forward_agent == (said["forwardagent"] == ["yes"])
        return True

    return check


ACCEPTED = [
    "",
    "Port 2222 # prod",
    "Host other # not h\nPort 1",
    "Host other # bob's box\nPort 1",
    "Host # nobody\nPort 1",
    "Host a,h\nPort 1",
    "Host H\nPort 1",
    "Host * !h\nPort 1",
    "Host !other\nPort 1",
    "Host [h]\nPort 1",
    "Host 'a b' \"h\"\nPort 1",
    "\t pOrT\t=\t1\r\nUser=u\r\n",
    '"Port" 1',
    "User a#b",
    "User DOMAIN\\me",
    "User me@realm",
    "IdentityFile C:\\Users\\x\\k",
    'IdentityFile "/a b"\nIdentityFile /a\\ c\nIdentityFile "/a\\ d"\nIdentityFile /e\\\\f\\"g\nIdentityFile \'/a b\'',
    "HostName %h.Example.COM\nHostKeyAlias MiXed",
    "HostName FD00::0:5",
    "HostName 127.1",
    "UserKnownHostsFile /%h/%n/%p/%r/%u/%i/%l/%L/%k/%C/%%h /${PATH}\nHostName Real\nPort 2\nUser u",
    "UserKnownHostsFile none",
    "HostName real\nMatch host REAL originalhost h\nPort 1",
    "Match host=h !user nobody-here\nPort 1",
    "Match host h all\nPort 1",
    'Match exec "test %h = h"\nPort 1\nMatch !exec "test %p = 2"\nUser u',
    "Host h\nHostName real\nPort 1\nHost real\nUser u\nMatch final\nPort 2\nHostName late",
    "Match canonical\nPort 1",
    "Match canonical\nPort 1\nMatch final all\nUser u",
    "ProxyCommand=nc a 1 2>/dev/null | ${x} # kept\nProxyJump j",
    "ProxyJump u@j:2,[::1]:3 # dropped\nProxyCommand x",
    "ProxyJump none\nProxyCommand x\nProxyJump j",
    "ProxyCommand none\nProxyJump j",
    "LocalForward 80 a:http\nLocalForward [::1]:81 [::2]:2\nLocalForward /l/%h /r/%p\nLocalForward *:82 a:1",
    "RemoteForward 1080\nRemoteForward 0 a:1\nRemoteForward /r a:1\nDynamicForward a:1081\nDynamicForward 1082",
    "LocalForward 80 a:1\nClearAllForwardings yes",
    "ForwardAgent yes\nForwardAgent /socket",
    "ServerAliveInterval 1h30m5\nConnectTimeout none\nConnectTimeout 10S",
    "RekeyLimit 1.5G\nRekeyLimit 1M 1h",
    "RekeyLimit default none",
    "PubkeyAuthentication unbound\nChallengeResponseAuthentication no",
    "PreferredAuthentications gssapi-with-mic,password,publickey",
    "IgnoreUnknown Foo*,bar\nFOOD 1\nBar 2",
    "Protocol 2\nUseRoaming no\nCipher x\nControlMaster auto",
    "ControlMaster no\nControlPath NONE",
    "ControlPath /c",
    "KnownHostsCommand /usr/bin/sss_ssh_knownhosts %H\nVerifyHostKeyDNS ask",
    "KnownHostsCommand NONE\nKnownHostsCommand /keys",
    "ProxyUseFdpass yes\nProxyJump j",
    "PermitRemoteOpen a:1 [::1]:* *:2 :3\nPermitRemoteOpen b:1\nRemoteForward 1080",
    "RemoteCommand echo %h %r ${HOME} %% # kept\nRequestTTY true\nNumberOfPasswordPrompts 0",
    "Host other\nConnectionAttempts 0",
    "Tunnel yes\nClearAllForwardings yes",
    "CanonicalizeHostname yes\nHostName Real\nHost real\nPort 1\nMatch canonical\nUser u",
    "Match final\nCanonicalizeHostname yes\nCanonicalizeFallbackLocal no",
    "CanonicalDomains A.b. c_d\nCanonicalizeMaxDots 0\nCanonicalizePermittedCNAMEs NONE",
    'User "First Last"',
    "User ann:db7",
    "User -a",
    "User a$",
    'HostName "a b"',
    "HostName ÄB\nHostKeyAlias ÄB",
    "HostName 0x7F.1",
    "ProxyJump CORP\\a@j:+2",
    "ProxyJump a:b@c@j:",
    "LocalForward :80 :1\nLocalForward [81] [a]:[1]\nLocalForward +82 a:1:\nLocalForward 83:a 1",
    'LocalForward " 80" a\\:b:1\nLocalForward a/b:81 c/d:1\nLocalForward 82 a/1\nLocalForward 83 [fe80::1%lo]:1',
    "LocalForward ~/a ~/b\nLocalForward lo:80 /c\nLocalForward /d a:1",
    "RemoteForward :80\nRemoteForward *:81\nRemoteForward 0\nRemoteForward /a",
    'RemoteForward 82 ""\nRemoteForward 83:/b',
    "DynamicForward :80\nDynamicForward 81:\nDynamicForward /a\nDynamicForward 82:/b",
]
REJECTED = [
    "Prot 1",
    "Host other\nProt 1",
    "Foo 1\nIgnoreUnknown foo",
    "Host other\nIgnoreUnknown foo\nFoo 1",
    "Port",
    "Port # none",
    "Port 0",
    "Port 65536",
    "Port 1 2",
    "Host other\nPort x1",
    'User "u',
    'User ""',
    'Host ""',
    "BatchMode maybe",
    "ServerAliveInterval 1x",
    "ServerAliveInterval -1",
    "ServerAliveCountMax 1m",
    "RekeyLimit 15",
    "HostName %p",
    "UserKnownHostsFile none /a",
    "UserKnownHostsFile /%z",
    "UserKnownHostsFile /${TUNNELKIT_NOT_SET}",
    "LocalForward 80",
    "LocalForward 80 a",
    "LocalForward 80 a:0",
    "DynamicForward 80:a:1",
    "ProxyJump a:0",
    "Match",
    "Match host",
    "Match colour red",
    "Match all host h",
    "Match canonical final all",
    "LocalForward a:b:80 a:1",
    "LocalForward /a 80:/c",
    "LocalForward 80 [a]b:1",
    "RemoteForward a 80",
    "PermitRemoteOpen a",
    "PermitRemoteOpen a/1",
    "PermitRemoteOpen a:0",
    "PermitRemoteOpen any a:1",
    "CanonicalizeHostname ask",
    "CanonicalDomains none a",
    "CanonicalDomains .a",
    "CanonicalDomains a..b",
    "CanonicalDomains a,b",
    "Host other\nCanonicalizePermittedCNAMEs a:",
    "ConnectionAttempts 0",
    "ControlMaster maybe",
    "GatewayPorts clientspecified",
    "SessionType shell",
    "RemoteCommand %z",
    "Match localnetwork 127.0.0.1/8",
    "Match localnetwork 127.*",
    "Match localnetwork !10.0.0.0/8",
    "Match localnetwork 127.0.0.0/255.0.0.0",
    "Match host other localnetwork 10.0.0.0/8,",
]
NEWER = [
    "Match !final\nPort 1\nHost real\nUser u\nHost h\nHostName real",
    "Tag a\nMatch tagged a,b\nPort 1",
    'Match tagged *\nPort 1\nMatch tagged ""\nPort 2',
    'Match command *\nPort 1\nMatch command ""\nPort 2',
    "Match sessiontype shell\nPort 1\nMatch sessiontype none version OpenSSH_1*\nPort 2",
    "User %h-%u",
    "ProxyJump a,u@b:2\nUserKnownHostsFile /%j/%C",
]


@pytest.mark.parametrize("text", ACCEPTED)
def test_both_accept(agree, text):
    assert agree(text)


@pytest.mark.parametrize("text", REJECTED)
def test_both_reject(agree, text):
    assert not agree(text)


@pytest.mark.parametrize("text", NEWER)
def test_newer_syntax(agree, ssh_version, text):
    if ssh_version < (10, 5):
        pytest.skip("this ssh does not know the syntax")
    assert agree(text)


@pytest.mark.parametrize("command", [None, "", "uptime -p"])
@pytest.mark.parametrize("first", ["", "SessionType none\nRequestTTY force", "SessionType subsystem\nRequestTTY true"])
def test_match_sees_the_command(agree, ssh_version, first, command):
    blocks = [f"Match sessiontype {kind}\nUser {kind}" for kind in ("none", "shell", "exec", "subsystem")]
    blocks.append('Match command "uptime *"\nPort 1')
    assert agree("\n".join([first, *(blocks if ssh_version >= (10, 5) else [])]), command=command)


def test_command_line_comes_first(agree):
    text = "Match user me\nCompression yes\nHost *\nUser u\nPort 1\nProxyCommand x\nIdentityFile /b\nConnectTimeout 1"
    options = ["IdentityFile=/a", "ConnectTimeout 2", "User other"]
    arguments = ["-l", "me", "-p", "2", "-J", "j", *(f"-o{option}" for option in options)]
    assert agree(text, arguments=arguments, user="me", port=2, jump="j", options=options)


@pytest.mark.parametrize("spec", ["+aes128-cbc", "-aes*-ctr,chacha*", "^aes256-ctr,aes128-cbc", "aes256-ctr,3des-cbc"])
def test_algorithm_lists(ssh_version, spec):
    available = subprocess.run(["ssh", "-Q", "cipher"], capture_output=True, text=True).stdout.split()
    default = ask_ssh("none", "h")["ciphers"][0].split(",")
    expected = ask_ssh("none", "h", f"-oCiphers={spec}")["ciphers"][0].split(",")
    assert select_algorithms(spec, default, available) == expected


HOSTS = ["h", "H", "web", "web1", "db.prod"]
PATTERNS = [*HOSTS, "*", "*", "web?", "w*b*", "*.prod", "real", "*.example"]
SETTINGS = {
    "HostName": ["real", "%h.example", "WEB", "db.prod"],
    "User": ["ann", "bob", '"ann"'],
    "Port": ["1", "2222", "'22'"],
    "IdentityFile": ["/a", "/b", '"/c d"'],
    "CertificateFile": ["/a-cert", "/b-cert"],
    "ProxyJump": ["none", "j", "u@j:2,k"],
    "ProxyCommand": ["none", "nc a 1"],
    "LocalForward": ["80 a:1", "lo:81 [::1]:2"],
    "RemoteForward": ["1080", "80 /s"],
    "DynamicForward": ["1080"],
    "ForwardAgent": ["yes", "no", "/dev/null"],
    "ConnectTimeout": ["none", "5", "1m"],
    "ServerAliveInterval": ["0", "2m3s"],
    "RekeyLimit": ["1G", "default 1h", "64K none"],
    "AddressFamily": ["inet", "INET6", "any"],
    "BindAddress": ["127.0.0.1"],
    "HostKeyAlias": ["Alias", "other"],
    "StrictHostKeyChecking": ["yes", "off", "accept-new", "ask"],
    "UserKnownHostsFile": ["/%h-%p /%r-%k", "/%n", "none"],
    "PasswordAuthentication": ["no", "true"],
    "BindInterface": ["lo", "eth0"],
    "PermitRemoteOpen": ["any", "none", "a:1 *:2"],
    "ControlMaster": ["no", "auto"],
    "ControlPath": ["none", "/c-%h"],
    "RemoteCommand": ["none", "echo %h %p"],
    "ConnectionAttempts": ["2", "3"],
    # With no domains and no CNAME rules, this reads the files twice and looks nothing up.
    "CanonicalizeHostname": ["yes", "no", "always"],
} | {keyword: ["yes", "No"] for keyword in FLAGS}


def generate(rng, directory, depth=0):
    def patterns(names, separator):
        return separator.join(rng.choice(["", "", "", "!"]) + rng.choice(names) for _ in range(rng.randint(1, 3)))

    def criterion():
        return rng.choice(
            [
                f"{rng.choice(['host', '!host', 'originalhost'])} {patterns(PATTERNS, ',')}",
                f"{rng.choice(['user', '!user', 'localuser'])} {patterns(['ann', 'b*', '*', local_user()], ',')}",
                rng.choice(["final", "canonical", "!canonical", 'exec "test %p = 22"', '!exec "test %h = real"']),
            ]
        )

    lines = []
    for _ in range(rng.randint(3, 25 >> depth)):
        kind = rng.random()
        if kind < 0.15:
            keyword, value = "Host", patterns(PATTERNS, " ")
        elif kind < 0.3:
            keyword, value = "Match", rng.choice(["all", criterion(), f"{criterion()} {criterion()}"])
        elif kind < 0.36 and depth < 2:
            stem = directory / str(rng.getrandbits(32))
            for suffix in rng.sample("aBc", 2):
                path = stem.with_suffix(f".{suffix}")
                path.touch(0o600)
                path.write_text(generate(rng, directory, depth + 1))
            keyword, value = "Include", f"{stem}.*"
        else:
            keyword = rng.choice([*SETTINGS, "HostName", "User", "Port"])
            value = rng.choice(SETTINGS[keyword])
        keyword = rng.choice([keyword, keyword.lower(), keyword.upper()])
        ending = rng.choice(["", " ", "\r", "\n", "\n # it's a note", "" if value == "none" else " # note"])
        lines.append(rng.choice(["", "  ", "\t"]) + keyword + rng.choice([" ", "\t", "=", " = "]) + value + ending)
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(10))
def test_generated_configs(agree, tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(int(os.environ.get("SSH_CONFIG_ROUNDS", "15"))):
        assert agree(generate(rng, tmp_path), rng.choice(HOSTS))
