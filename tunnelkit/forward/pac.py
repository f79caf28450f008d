"""The script at /proxy.pac, which makes a browser send a `-D` port its routes and nothing else. It does no I/O."""

import json

from tunnelkit.model.addresses import Endpoint
from tunnelkit.model.routes import Routes

# It follows `Routes.covers`, in the old JavaScript that every browser's interpreter takes. Addresses are compared as
# strings of bits after their version, because only some browsers have functions for IPv6. A route names no DIRECT
# after its proxy, so that a browser never falls back to the local network.
_FUNCTIONS = r"""
function bitsOf(address) {
  var isSix = address.indexOf(":") >= 0, halves = address.split("::"), bits = "";
  if (!isSix && !/^\d+\.\d+\.\d+\.\d+$/.test(address)) return "";
  var parts = halves[0] ? halves[0].split(/[.:]/) : [], rest = halves[1] ? halves[1].split(":") : [];
  while (isSix && parts.length + rest.length < 8) parts.push("0");
  parts = parts.concat(rest);
  for (var i = 0; i < parts.length; i++)
    bits += (parseInt(parts[i], isSix ? 16 : 10) + (isSix ? 65536 : 256)).toString(2).slice(1);
  return /^0{80}1{16}/.test(bits) ? "4" + bits.slice(96) : (isSix ? "6" : "4") + bits;
}

function isRouted(host) {
  var bits = bitsOf(host), i;
  if (!bits) {
    if (/(^|\.)localhost$|^localhost\.localdomain$/.test(host)) return false;
    for (i = 0; i < names.length; i++) {
      var tail = names[i].slice(1);
      if (names[i] == host || (names[i].charAt(0) == "*" && host.slice(host.length - tail.length) == tail)) return true;
    }
    if (networks.length) bits = bitsOf(dnsResolve(host) || "");
  }
  if (/^401111111|^40+$|^60+1?$/.test(bits)) return false;
  for (i = 0; i < networks.length; i++)
    if (bits.indexOf(networks[i]) == 0) return true;
  return false;
}

function FindProxyForURL(url, host) {
  return isRouted(host.toLowerCase().replace(/^\[|\]$|\.$/g, "")) ? proxy : "DIRECT";
}
"""


def pac_script(routes: Routes, proxy: Endpoint) -> str:
    """Return a proxy auto-configuration script that sends the routes to the HTTP proxy at this address."""
    networks = [f"{net.version}{int(net[0]):0{net.max_prefixlen}b}"[: 1 + net.prefixlen] for net in routes.networks]
    values = {"proxy": f"PROXY {proxy}", "names": sorted(routes.names), "networks": networks}
    return "".join(f"var {name} = {json.dumps(value)};\n" for name, value in values.items()) + _FUNCTIONS
