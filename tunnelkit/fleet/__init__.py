"""CoreOS fleet through a tunnel: machines, units and their states.

    async with Fleet(tunnel) as fleet:
        await fleet.apply("www.service", unit_text, state="launched")

`client` makes the requests and returns the values in `records`. Before it sends a unit, `unit_file` parses it and
`rules` checks it. `socket_transport` finds a way to fleet's unix socket on the gateway.
"""

from tunnelkit.fleet.client import Fleet
from tunnelkit.fleet.records import Applied, Machine, State, Unit, UnitState
from tunnelkit.fleet.unit_file import Option, parse_unit

__all__ = ["Applied", "Fleet", "Machine", "Option", "State", "Unit", "UnitState", "parse_unit"]
