"""What can be asked of a tunnel from another thread or process, with arguments and results that can travel."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunnelkit.tunnel import Tunnel


async def perform(tunnel: "Tunnel", name: str, *args: Any) -> Any:
    call: list[Any] = [name, *args]
    match call:
        case ["start"]:
            await tunnel._start()
        case ["status"]:
            pass
        case ["forward", target, kind]:
            return (await tunnel.forward(target, kind=kind))._status()
        case ["remove", forward]:
            if forward in tunnel:
                await tunnel[forward].aclose()
        case ["remote", command, stdin, max_output]:
            return await tunnel.remote(command, input=stdin, max_output=max_output)
        case ["wait"]:
            await tunnel.wait()
        case ["latest_failure", besides]:
            return tunnel._latest_failure(besides)
        case ["close", drain]:
            await tunnel.aclose(drain=drain)
        case _:
            raise ValueError(f"unknown call {name!r}")
    return tunnel.status()
