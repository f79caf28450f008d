"""Every command, with what a Tab needs to know of it. Loading the commands' own modules would make a Tab slow."""

from typing import NamedTuple

from tunnelkit_cli.completion import Completer, entries, gateways, names


class Listing(NamedTuple):
    """What is known of a command before its module is loaded."""

    label: str
    """The few words that zsh and fish show beside the command's name."""
    first_argument: Completer | None = None
    """What completes the command's first argument. A test holds this to what the command declares."""


COMMANDS = {
    "open": Listing("Open a tunnel", gateways),
    "ssh": Listing("Make a tunnel from an ssh command line"),
    "run": Listing("Run a local command with a tunnel", gateways),
    "remote": Listing("Run a command on the gateway", gateways),
    "connect": Listing("Join stdin and stdout to a target", gateways),
    "up": Listing("Run this project's tunnels", entries),
    "down": Listing("Close this project's tunnels"),
    "restart": Listing("Restart tunnels on the same ports", names),
    "add": Listing("Add forwards to a running tunnel", names),
    "remove": Listing("Remove forwards from a running tunnel", names),
    "reload": Listing("Apply changes to tunnelkit.toml", names),
    "env": Listing("Print a tunnel's variables", names),
    "ls": Listing("List running tunnels"),
    "status": Listing("Show a tunnel's state", names),
    "logs": Listing("Print a tunnel's log", names),
    "close": Listing("Close tunnels", names),
    "wait": Listing("Wait until a tunnel is ready", names),
    "trust": Listing("Record a gateway's host key", gateways),
    "doctor": Listing("Check each step to a target", gateways),
    "demo": Listing("See a tunnel survive a dropped link"),
    "terraform": Listing("Serve Terraform's external data source"),
    "consul": Listing("Read and change Consul"),
    "fleet": Listing("Manage a fleet cluster"),
}
