"""All that we know about the kinds of config entry, as data. The facts come from agent/structs in Consul's source.

This is no schema: the server judges fields. A field is listed only if the stored entry cannot be compared with the
document without knowing about it. A kind or a field that is missing here can still be applied.

A field is named by the end of its path, such as `Listeners.Protocol`, or with a leading dot by the whole of it. A path
leaves out positions in lists and the names of subsets. `*` stands for any text, and spaces separate several names.
"""

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


class Shape(enum.Enum):
    """What a field holds."""

    PLAIN = enum.auto()
    """A simple value or a record, which is an object whose keys are field names."""
    LIST = enum.auto()
    """A list of records. HCL may write it as one block, which looks like a single record."""
    NAMED = enum.auto()
    """Records under names of the user's choosing."""
    TEXTS = enum.auto()
    """Strings under names of the user's choosing."""
    OPAQUE = enum.auto()
    """Anything at all, which Consul stores without reading it."""


class Form(enum.Enum):
    """How the server respells a value."""

    LOWER_CASE = enum.auto()
    UPPER_CASE = enum.auto()
    DURATION = enum.auto()
    PERCENTAGE = enum.auto()
    SORTED = enum.auto()


class Inherited(enum.Enum):
    """A default that is the namespace or partition of the entry itself."""

    ALWAYS = enum.auto()
    IF_LOCAL = enum.auto()
    """The default is inherited only in a record that names no peer or sameness group."""


@dataclass(frozen=True)
class Field:
    """How the server treats one field of a config entry."""

    shape: Shape = Shape.PLAIN
    form: Form | None = None
    default: str | int | Inherited | None = None
    """What the server fills in if the field is empty."""
    pointer: bool = False
    """Whether 0, false or {} means something other than leaving the field out."""
    ignored: bool = False
    """Whether the value is the server's own, or only says where the entry is."""
    secret: bool = False
    """Whether a diff shows only the value's hash."""


@dataclass(frozen=True)
class Kind:
    """How the server treats one kind of config entry."""

    fields: Mapping[str, Field] = field(default_factory=dict)
    """The fields that need special treatment, by the names that the top of this module describes."""
    only_name: str | None = None
    """The name of the one entry that the kind can have. A document need not give it."""
    has_name_field: bool = True
    """Whether the server takes a Name in the entry itself."""
    named_after_partition: bool = False
    """Whether an entry is kept in the default namespace of the partition that it is named after."""


_PLAIN = Field()
_IGNORED = Field(ignored=True)
_POINTER = Field(pointer=True)
_LIST = Field(Shape.LIST)
_LOWER_CASE = Field(form=Form.LOWER_CASE)
_UPPER_CASE = Field(form=Form.UPPER_CASE)

_ROUTE = {".Status": _IGNORED, "Parents.Kind": Field(default="api-gateway")}

KINDS = {
    "proxy-defaults": Kind({".Config": Field(Shape.OPAQUE)}, only_name="global"),
    "mesh": Kind(only_name="mesh", has_name_field=False),
    "service-defaults": Kind(
        {".Protocol Defaults.Protocol Overrides.Protocol": _LOWER_CASE, ".UpstreamConfig.Overrides": _LIST}
    ),
    "sameness-group": Kind({"Members": _LIST, "Members.Partition": _PLAIN}),
    "jwt-provider": Kind({"ClockSkewSeconds": Field(default=30), "Locations": _LIST}),
    "service-resolver": Kind({".Subsets .Failover": Field(Shape.NAMED), "Targets HashPolicies": _LIST}),
    "service-splitter": Kind({"Splits": _LIST, "Splits.Weight": Field(form=Form.PERCENTAGE)}),
    "service-router": Kind(),
    "ingress-gateway": Kind(
        {"Listeners.Protocol": Field(form=Form.LOWER_CASE, default="tcp"), "Listeners.TLS": _POINTER}
    ),
    "terminating-gateway": Kind(
        {"CredentialInjection": _POINTER, "MessageTimeout": Field(form=Form.DURATION, default="0.25s")}
    ),
    "service-intentions": Kind(
        {
            "Sources": Field(Shape.LIST, Form.SORTED),
            "Sources.Type": Field(default="consul"),
            "Sources.Namespace Sources.Partition": Field(default=Inherited.IF_LOCAL),
            "Precedence LegacyID LegacyCreateTime LegacyUpdateTime": _IGNORED,
            "Permissions": _LIST,
        }
    ),
    "exported-services": Kind({"Consumers": _LIST, "Consumers.Partition": _PLAIN}, named_after_partition=True),
    "inline-certificate": Kind(),
    "file-system-certificate": Kind({"PrivateKey": _PLAIN}),  # In this kind the key is a path, and no secret.
    "api-gateway": Kind(
        {
            ".Status": _IGNORED,
            "Listeners.Protocol": _LOWER_CASE,
            "Certificates PerPort CACertificateRefs": _LIST,
            "Certificates.Kind": Field(default="inline-certificate"),
            "CACertificateRefs.Kind": Field(default="file-system-certificate"),
            "FrontendTLS.*.Mode": Field(default="AllowValidOnly"),
            ".Defaults.MaxConnections .Defaults.Max*Requests FrontendTLS.Default PerPort.Validation": _POINTER,
        }
    ),
    "http-route": Kind(
        {
            **_ROUTE,
            "Rules Matches Headers Query ExtProc": _LIST,
            "Services.Weight": Field(default=1),
            "Matches.Method": _UPPER_CASE,
            "Matches.Path.Match": Field(default="prefix"),
            "Matches.Path.Value": Field(default="/"),
            "URLRewrite RetryFilter TimeoutFilter": _POINTER,
        }
    ),
    "tcp-route": Kind(_ROUTE),
    "inference-gateway": Kind(
        {
            "FailureMode": Field(form=Form.LOWER_CASE, default="closed"),
            "PII.Scope PII.DefaultAction Detectors.Action": _LOWER_CASE,
            "Detectors": _LIST,
            "Metrics.Enabled Prometheus.Port": _POINTER,
        }
    ),
    # These two come last so that the limits which they set cannot hold up the other entries of a run.
    "control-plane-request-limit": Kind(
        {
            ".ACL .Catalog .ConfigEntry .ConnectCA .Coordinate .DiscoveryChain .Health .Intention .KV": _POINTER,
            ".Tenancy .PreparedQuery .Session .Txn": _POINTER,
        }
    ),
    "rate-limit": Kind({"ReadRate WriteRate": _POINTER}, only_name="global"),
}
"""The kinds that we know, in the order in which they are applied, because each may rely on those before it."""

_IN_ANY_KIND = {
    ".CreateIndex .ModifyIndex .Hash .Namespace .Partition": _IGNORED,
    "Namespace Partition": Field(default=Inherited.ALWAYS),
    "Meta LegacyMeta Add Set": Field(Shape.TEXTS),
    "Arguments": Field(Shape.OPAQUE),
    "PrivateKey": Field(secret=True),
    "Listeners Services Routes Parents Providers VerifyClaims EnvoyExtensions": _LIST,
    "Expose.Paths HTTP.Header HTTP.QueryParam": _LIST,
    "Methods": _UPPER_CASE,
    "*Timeout *Interval *Duration TTL": Field(form=Form.DURATION),
    "BaseEjectionTime": Field(form=Form.DURATION, pointer=True),
    "PassiveHealthCheck *Consecutive5xx *ConsecutiveGatewayFailure MaxEjectionPercent": _POINTER,
    "Limits Limits.MaxConnections Limits.Max*Requests MaxRequestHeadersKB CookieConfig ExtAuthz": _POINTER,
}
"""The fields of every kind, unless its own table names them too. In each table, the first name that fits counts."""

_UNKNOWN_KIND = Kind({".Config": Field(Shape.OPAQUE)})


def fold(key: str) -> str:
    """Return the one spelling that a field's name has in snake_case, CamelCase and any other case."""
    return key.replace("_", "").lower()


def kind_called(name: str) -> Kind:
    """Return what is known about a kind, which for an unknown one is next to nothing."""
    return KINDS.get(name, _UNKNOWN_KIND)


@functools.lru_cache(maxsize=1024)
def field_at(kind: str, path: str) -> Field:
    """Return what is known about a field. `path` joins its parents' folded names and its own, each after a dot."""
    for table in (kind_called(kind).fields, _IN_ANY_KIND):
        for names, found in table.items():
            for name in fold(names).split():
                if fnmatchcase(path, name if name.startswith(".") else f"*.{name}"):
                    return found
    return _PLAIN
