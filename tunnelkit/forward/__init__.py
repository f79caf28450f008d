"""What travels over a link: listeners, relays, streams, remote commands, and the windows that bound them."""

import tunnelkit.ssh  # noqa: F401  (it must come before asyncssh)
