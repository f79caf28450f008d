"""From a gateway's name to a link that is kept alive: ssh_config, host trust, login and dialling."""

import warnings

# asyncssh supports algorithms that cryptography has deprecated and that we never offer, and importing it
# warns of each. Every module that imports asyncssh imports this package first.
warnings.filterwarnings("ignore", message=".*deprecated", module=r"asyncssh\.")
