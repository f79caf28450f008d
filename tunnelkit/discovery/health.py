"""Reading the instances of a service from the JSON of Consul's `/v1/health/service` endpoint."""

from collections.abc import Mapping
from dataclasses import dataclass

from tunnelkit.http.rest import UncheckedJSON


@dataclass(frozen=True)
class Instance:
    """One registration of a service, on one node."""

    id: str
    service: str
    node: str
    address: str
    """The service's own address or, if it has none, that of its node."""
    port: int
    """The service's port or, if it has several named ones, its default port."""
    tags: list[str]
    meta: Mapping[str, str]


def instance_from_json(item: UncheckedJSON) -> Instance:
    """Return the instance that one item of the reply describes."""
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


def weight_from_json(item: UncheckedJSON) -> int | None:
    """Return the weight that Consul's SRV answers give this instance, or None if they leave it out.

    The worst of its own checks and its node's decides. Maintenance mode shows as a critical check.
    """
    statuses = {check["Status"] for check in item.get("Checks") or ()}
    if "critical" in statuses:
        return None
    weights = item["Service"].get("Weights") or {}
    return max(0, int(weights.get("Warning" if "warning" in statuses else "Passing", 1)))
