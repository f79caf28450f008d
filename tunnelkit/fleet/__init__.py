"""CoreOS fleet through a tunnel: machines, units and their states.

async with Fleet(tunnel) as fleet:
    await fleet.apply("www.service", unit_text, state="launched")
"""

from tunnelkit.fleet.client import Fleet
from tunnelkit.fleet.records import Applied, Machine, State, Unit, UnitState
from tunnelkit.fleet.unit_file import Option, parse_unit

__all__ = ["Applied", "Fleet", "Machine", "Option", "State", "Unit", "UnitState", "parse_unit"]
