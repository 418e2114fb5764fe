"""Which proxy, if any, leads to the coordinator.

httpx parses every proxy variable and exception, and fails on one that it does not know even if it is not needed.
"""

import re
from ipaddress import ip_address, ip_network
from urllib.request import getproxies


def proxy_for(host: str, port: int) -> str | None:
    variables = getproxies()
    exceptions = re.split(r"[,;\s]+", variables.get("no", "").lower())
    proxy = (variables.get("https") or variables.get("all") or "").strip()
    if not proxy or any(_covers(entry, host.lower(), port) for entry in exceptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry of NO_PROXY is `*`, a domain, an address or a network, perhaps with a port or written as a URL."""
    entry = re.sub(r"^(https|all)://", "", entry).rstrip("/")
    if "]:" in entry or entry.count(":") == 1:
        entry = entry.removesuffix(f":{port}")
    try:
        return ip_address(host) in ip_network(re.sub(r"[\[\]]", "", entry), strict=False)
    except ValueError:
        domain = entry.strip("*.")
        return entry == "*" or (bool(domain) and f".{host.rstrip('.')}".endswith(f".{domain}"))
