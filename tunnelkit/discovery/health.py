"""What Consul says of a service's instances."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunnelkit.http.service import UncheckedJSON


@dataclass(frozen=True)
class Instance:
    """One registration of a service, on one node."""

    id: str
    service: str
    node: str
    address: str
    """The service's own or, if it has none, its node's."""
    port: int
    """Of several named ports, the default one."""
    tags: list[str]
    meta: Mapping[str, str]


def instance_from_json(item: UncheckedJSON) -> Instance:
    service = item["Service"]
    node = item["Node"]
    default_port = next((port["Port"] for port in service.get("Ports") or () if port.get("Default")), 0)
    return Instance(
        id=service["ID"],
        service=service["Service"],
        node=node["Node"],
        address=service.get("Address") or node["Address"],
        port=service.get("Port") or default_port,
        tags=service.get("Tags") or [],
        meta=service.get("Meta") or {},
    )
