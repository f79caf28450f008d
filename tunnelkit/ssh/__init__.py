"""From a gateway's name to a link that is kept alive: ssh_config, host trust, login and dialling.

Every module that imports asyncssh imports this package first, which makes that import quick.
"""

import ctypes.util


def _import_asyncssh() -> None:
    # It looks for optional C libraries. For each that Linux's cache lacks, ctypes goes on to run a compiler and a
    # linker, which is slow, and raises where no folder is writable. So for this import, the cache is enough.
    thorough = ctypes.util.find_library
    ctypes.util.find_library = getattr(ctypes.util, "_findSoname_ldconfig", thorough)
    try:
        import asyncssh  # noqa: F401
    finally:
        ctypes.util.find_library = thorough


_import_asyncssh()
