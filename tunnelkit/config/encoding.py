"""Text files as people save them: UTF-8, with or without a BOM, or the UTF-16 that PowerShell's `>` writes."""

import codecs


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode(data: bytes, errors: str = "strict") -> str:
    return data.decode("utf-16" if is_utf16(data) else "utf-8-sig", errors)
