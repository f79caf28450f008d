"""Asking a health server."""

import http.client

from tests.lab.waiting import PATIENCE


def get(port, path="/readyz", method="GET"):
    """The status and the body, or None and the error if there is no answer."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except OSError as error:
        return None, str(error)
    finally:
        connection.close()
