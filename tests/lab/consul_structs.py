"""How today's Consul decodes, normalises and encodes config entries, after agent/structs in its source.

It shares nothing with the adapter. It has a selection of each kind's fields, and none of the rules for their values.

A struct is a list of `Field:type`. The type is a string unless it is given, and `?` marks a field that replies leave
out when it is empty. As in Go, `*` is a pointer and `[]` a list; `{}` is a map. A `duration` is given back in
nanoseconds, and a `timeout` as text.
"""

import re

PLACE = "Namespace? Partition?"
_ENTRY = f"Meta?:{{}}str Hash?:int CreateIndex:int ModifyIndex:int {PLACE}"
_PROXY = "Mode? TransparentProxy:TProxy MeshGateway:Mode Expose:Expose EnvoyExtensions?:[]Extension MutualTLSMode?"
_HEADERS = "RequestHeaders?:*Headers ResponseHeaders?:*Headers"
_LIMITS = "MaxConnections{0} MaxPendingRequests{0} MaxConcurrentRequests{0} PassiveHealthCheck?:*HealthCheck"

KINDS = {
    "service-defaults": f"Kind Name Protocol {_PROXY} ExternalSNI? UpstreamConfig?:*Upstreams "
    "MaxRequestHeadersKB?:*int",
    "proxy-defaults": f"Kind Name Config:{{}}any {_PROXY} AccessLogs:AccessLogs",
    "service-router": "Kind Name Routes:[]Route",
    "service-splitter": "Kind Name Splits:[]Split",
    "service-resolver": "Kind Name DefaultSubset? Subsets?:{}Subset Redirect?:*Target Failover?:{}Failover "
    "ConnectTimeout?:timeout RequestTimeout?:timeout LoadBalancer?:*Balancer",
    "ingress-gateway": "Kind Name TLS:GatewayTLS Listeners:[]IngressListener Defaults?:*IngressDefaults",
    "terminating-gateway": "Kind Name Services:[]Linked CredentialInjection?:*Injection",
    "service-intentions": "Kind Name Sources:[]Source JWT?:*Requirement",
    "mesh": "TransparentProxy:MeshTProxy TLS?:*MeshTLS HTTP?:*MeshHTTP",
    "exported-services": "Name Services?:[]Exported",
    "sameness-group": "Name DefaultForFailover?:bool IncludeLocal?:bool Members:[]Consumer",
    "api-gateway": "Kind Name TLS:GatewayTLS FrontendTLS?:*Frontend Listeners:[]Listener Defaults?:*Limits "
    "ExtAuthz?:*Switch Status:Status",
    "http-route": "Kind Name Parents:[]Reference Rules:[]Rule Hostnames:[]str Status:Status",
    "tcp-route": "Kind Name Parents:[]Reference Services:[]Named Status:Status",
    "inline-certificate": "Kind Name Certificate PrivateKey",
    "file-system-certificate": "Kind Name Certificate PrivateKey",
    "jwt-provider": "Kind? Name? JSONWebKeySet?:*KeySet Issuer? Audiences?:[]str Locations?:[]Location "
    "ClockSkewSeconds?:int",
    "control-plane-request-limit": "Kind Name Mode ReadRate:float WriteRate:float KV?:*Rates Catalog?:*Rates",
    "rate-limit": "Kind Name config?:*GlobalRates",
    "inference-gateway": "Kind Name Processor:Processor RequestTimeout? Failover?:*Tiers PII?:*PII "
    "Observability?:*Observability",
}
STRUCTS = {kind: f"{fields} {_ENTRY}" for kind, fields in KINDS.items()} | {
    "TProxy": "OutboundListenerPort?:int DialedDirectly?:bool",
    "Mode": "Mode?",
    "Expose": "Checks?:bool Paths?:[]ExposePath",
    "ExposePath": "ListenerPort?:int Path? LocalPathPort?:int Protocol? ParsedFromCheck?:bool",
    "Extension": "Name Required:bool Arguments:{}any ConsulVersion EnvoyVersion",
    "AccessLogs": "Enabled?:bool Type? Path? JSONFormat? TextFormat?",
    "Upstreams": "Overrides?:[]Upstream Defaults?:*Upstream",
    "Upstream": f"Name? {PLACE} Peer Protocol? ConnectTimeoutMs?:int Limits?:*Limits PassiveHealthCheck?:*HealthCheck "
    "MeshGateway:Mode",
    "Limits": _LIMITS.format("?:*int"),
    "HealthCheck": "Interval?:duration MaxFailures?:int EnforcingConsecutive5xx?:*int MaxEjectionPercent?:*int "
    "BaseEjectionTime?:*duration Consecutive5xx?:*int ConsecutiveGatewayFailure?:*int "
    "EnforcingConsecutiveGatewayFailure?:*int",
    "Route": "Match?:*RouteMatch Destination?:*Destination",
    "RouteMatch": "HTTP?:*HTTPMatch",
    "HTTPMatch": "PathExact? PathPrefix? PathRegex? Header?:[]Compared QueryParam?:[]Compared Methods?:[]str",
    "Compared": "Name Present?:bool Exact? Regex?",
    "Destination": f"Service? ServiceSubset? {PLACE} RequestTimeout?:timeout NumRetries?:int {_HEADERS}",
    "Headers": "Add?:{}str Set?:{}str Remove?:[]str",
    "Split": f"Weight:float Service? ServiceSubset? {PLACE} {_HEADERS}",
    "Subset": "Filter? OnlyPassing?:bool",
    "Target": f"Service? ServiceSubset? {PLACE} Datacenter? Peer?",
    "Failover": "Service? ServiceSubset? Namespace? Datacenters?:[]str Targets?:[]Target",
    "Balancer": "Policy? HashPolicies?:[]HashPolicy",
    "HashPolicy": "Field? FieldValue? CookieConfig?:*Cookie SourceIP?:bool",
    "Cookie": "Session?:bool TTL?:duration Path?",
    "GatewayTLS": "Enabled:bool TLSMinVersion?",
    "IngressListener": "Port:int Protocol TLS?:*GatewayTLS Services:[]IngressService",
    "IngressService": f"Name Hosts:[]str {_HEADERS} {_LIMITS.format('?:int')} {PLACE}",
    "IngressDefaults": _LIMITS.format(":int"),
    "Linked": f"Name? CAFile? SNI? {PLACE}",
    "Injection": "UDSPath? MessageTimeout?",
    "Source": f"Name Action? Permissions?:[]Permission Precedence:int Type Description? {PLACE} Peer? SamenessGroup?",
    "Permission": "Action HTTP?:*HTTPMatch JWT?:*Requirement",
    "Requirement": "Providers?:[]Provider",
    "Provider": "Name? VerifyClaims?:[]Claim",
    "Claim": "Path?:[]str Value?",
    "MeshTProxy": "MeshDestinationsOnly:bool",
    "MeshTLS": "Incoming?:*Versions Outgoing?:*Versions",
    "Versions": "TLSMinVersion? CipherSuites?:[]str",
    "MeshHTTP": "SanitizeXForwardedClientCert:bool",
    "Exported": "Name Namespace? Consumers?:[]Consumer",
    "Consumer": "Partition? Peer?",
    "Frontend": "Default?:*Validation PerPort?:[]FrontendPort",
    "FrontendPort": "Port:int Validation?:*Validation",
    "Validation": "Mode CACertificateRefs?:[]Reference",
    "Listener": "Name Hostname Port:int Protocol TLS:ListenerTLS MaxRequestHeadersKB?:*int",
    "ListenerTLS": "Certificates:[]Reference MaxVersion MinVersion CipherSuites:[]str",
    "Reference": f"Kind Name SectionName {PLACE}",
    "Switch": "Enabled:bool",
    "Status": "Conditions:[]Condition",
    "Condition": "Type Status Reason LastTransitionTime",
    "Rule": "Filters:Filters Matches:[]Match Services:[]HTTPService",
    "Filters": "Headers:[]Headers URLRewrite:*Rewrite RetryFilter:*Retry TimeoutFilter:*Timeouts",
    "Rewrite": "Path",
    "Retry": "NumRetries:int RetryOn:[]str RetryOnConnectFailure:bool",
    "Timeouts": "RequestTimeout:duration IdleTimeout:duration",
    "Match": "Headers:[]Matched Method Path:PathMatch Query:[]Matched",
    "Matched": "Match Name Value",
    "PathMatch": "Match Value",
    "HTTPService": f"Name Weight:int Filters:Filters Limits?:*Limits {PLACE}",
    "Named": f"Name {PLACE}",
    "KeySet": "Remote?:*Remote",
    "Remote": "URI? CacheDuration?:duration RequestTimeoutMs?:int RetryPolicy?:*RetryPolicy",
    "RetryPolicy": "NumRetries?:int RetryPolicyBackOff?:*BackOff",
    "BackOff": "BaseInterval?:duration MaxInterval?:duration",
    "Location": "Header?:*LocationHeader",
    "LocationHeader": "Name? ValuePrefix? Forward?:bool",
    "Rates": "ReadRate:float WriteRate:float",
    "GlobalRates": "ReadRate:*float WriteRate:*float priority:bool exclude_endpoints:[]str",
    "Processor": "FailureMode? BodyModelRouting?:bool",
    "Tiers": "RetryOn?:[]str MaxTiers?:int PerTryTimeout?",
    "PII": "Scope? DefaultAction? Detectors?:[]Detector",
    "Detector": "Name? Action?",
    "Observability": "Metrics?:*Metrics",
    "Metrics": "Enabled?:*bool Prometheus?:*Prometheus",
    "Prometheus": "Port?:*int",
}
_ZEROS = {"str": "", "int": 0, "float": 0, "bool": False, "duration": 0, "timeout": 0}
_NANOSECONDS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}


def fields(struct):
    for word in STRUCTS[struct].split():
        name, _, type = word.partition(":")
        yield name.rstrip("?"), type or "str", name.endswith("?")


def decode(value, type, where=""):
    """As leniently as Consul's settings for mapstructure. Raises ValueError in the server's words."""
    if type.startswith(("*", "[]", "{}")) and value is None:
        return None
    if type.startswith("[]"):
        items = value if isinstance(value, list) else [value] if value != {} else []
        return [decode(item, type[2:], f"{where}[{index}]") for index, item in enumerate(items)]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type.startswith("{}"):
        return {key: decode(item, type[2:], f"{where}[{key}]") for key, item in value.items()}
    type = type.removeprefix("*")
    if type == "any":
        return decode(value, "{}any") if isinstance(value, dict) else value
    if type in STRUCTS:
        if not isinstance(value, dict | None):
            raise ValueError(f"'{where}' expected a map")
        given = {key.lower(): (key, item) for key, item in (value or {}).items()}
        struct = {}
        for name, inner, _ in fields(type):
            item = given.pop(name.replace("_", "").lower(), (name, None))[1]
            struct[name] = decode(item, inner, f"{where}.{name}".lstrip("."))
        for key, _ in given.values():
            raise ValueError(f'invalid config key "{f"{where}.{key}".lstrip(".")}"')
        return struct
    if type in ("duration", "timeout") and isinstance(value, str):
        return int(sum(float(number) * _NANOSECONDS[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h)", value)))
    convert = {"str": str, "float": float, "bool": lambda value: value in (True, "true")}.get(type, int)
    try:
        return _ZEROS[type] if value is None else convert(value)
    except ValueError:
        raise ValueError(f"cannot parse '{where}' as {type}") from None


def encode(value, type):
    type = type.removeprefix("*")
    if value is None:
        return None
    if type.startswith("[]"):
        return [encode(item, type[2:]) for item in value]
    if type.startswith("{}"):
        return {key: encode(item, type[2:]) for key, item in value.items()}
    if type == "timeout":
        minutes, seconds = divmod(value / 10**9, 60)
        return f"{minutes:g}m{seconds:g}s".removeprefix("0m")
    if type not in STRUCTS:
        return value
    return {
        name: encode(value[name], inner)
        for name, inner, omits in fields(type)
        if not omits or (value[name] is not None if inner.startswith("*") else value[name])
    }


def normalise(kind, entry):
    """Each kind's Normalize, in place. The entry's own namespace and partition are already set."""

    def each(path):
        found = [entry]
        for name in path.split("."):
            values = [record[name] for record in found if record[name] is not None]
            found = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return found

    def fill(path, **defaults):
        for record in each(path):
            record |= {name: record[name] or default for name, default in defaults.items()}

    def respell(path, name, change):
        for record in each(path):
            value = record[name]
            record[name] = value and ([*map(change, value)] if isinstance(value, list) else change(value))

    place = {"Namespace": entry["Namespace"], "Partition": entry["Partition"]}
    match kind:
        case "proxy-defaults":
            entry["Name"] = entry["Name"] or "global"
        case "service-defaults":
            entry["Protocol"] = entry["Protocol"].lower()
            fill("UpstreamConfig.Overrides", **place)
            respell("UpstreamConfig.Overrides", "Protocol", str.lower)
            respell("UpstreamConfig.Defaults", "Protocol", str.lower)
        case "service-router":
            fill("Routes.Destination", **place)
            respell("Routes.Match.HTTP", "Methods", str.upper)
        case "service-splitter":
            respell("Splits", "Weight", lambda weight: round(weight, 2))
        case "ingress-gateway":
            fill("Listeners", Protocol="tcp")
            respell("Listeners", "Protocol", str.lower)
            fill("Listeners.Services", **place)
        case "terminating-gateway":
            fill("CredentialInjection", MessageTimeout="250ms")
            fill("Services", **place)
        case "service-intentions":
            for source in each("Sources"):
                if source["Peer"] or source["SamenessGroup"]:
                    source["Namespace"] = source["Namespace"] or "default"
                else:
                    source |= {name: source[name] or own.replace("*", "default") for name, own in place.items()}
                source["Precedence"] = 9 - (source["Name"] == "*")
            fill("Sources", Type="consul")
            respell("Sources.Permissions.HTTP", "Methods", str.upper)
            entry["Sources"].sort(key=lambda source: -source["Precedence"])
        case "exported-services":
            entry |= {"Namespace": "default", "Partition": entry["Name"]}
            fill("Services", Namespace="default")
        case "api-gateway":
            respell("Listeners", "Protocol", str.lower)
            fill("Listeners.TLS.Certificates", Kind="inline-certificate", **place)
            for validation in ("FrontendTLS.Default", "FrontendTLS.PerPort.Validation"):
                fill(validation, Mode="AllowValidOnly")
                fill(f"{validation}.CACertificateRefs", Kind="file-system-certificate", **place)
        case "http-route":
            fill("Parents", Kind="api-gateway", **place)
            fill("Rules.Services", Weight=1, **place)
            respell("Rules.Matches", "Method", str.upper)
            for path in each("Rules.Matches.Path"):
                path |= {} if path["Match"] else {"Match": "prefix", "Value": "/"}
        case "tcp-route":
            fill("Parents", Kind="api-gateway", **place)
            fill("Services", **place)
        case "jwt-provider":
            entry["ClockSkewSeconds"] = entry["ClockSkewSeconds"] or 30
        case "inference-gateway":
            fill("Processor", FailureMode="closed")
            respell("Processor", "FailureMode", str.lower)
            respell("PII", "Scope", str.lower)
            respell("PII", "DefaultAction", str.lower)
            respell("PII.Detectors", "Action", str.lower)
