import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunnelkit import SettingsError
from tunnelkit.http.rest import BaseURL, parse_address


@pytest.mark.parametrize(
    ("text", "target", "url"),
    [
        ("consul", "consul:8500", "http://consul:8500"),
        (" [fd00::5] ", "[fd00::5]:8500", "http://[fd00::5]:8500"),
        ("HTTPS://consul/", "consul:443", "https://consul:443"),
        ("http://consul:81/behind/proxy/", "consul:81", "http://consul:81/behind/proxy"),
        ("unix:///run/a b.sock", "/run/a b.sock", "http://localhost"),
        ("/run/consul.sock", "/run/consul.sock", "http://localhost"),
    ],
)
def test_addresses(text, target, url):
    assert parse_address(text, "address", 8500, False) == BaseURL(target, url)


@pytest.mark.parametrize(
    "text", ["", "ftp://a", "unix://a.sock", "a:b", "http://me:secret@a", "a:1?token=secret", "8500"]
)
def test_a_bad_address_is_refused_without_showing_a_secret(text):
    with pytest.raises(SettingsError, match="Bad") as caught:
        parse_address(text, "address", 8500, False)
    assert "secret" not in str(caught.value)


@given(st.lists(st.sampled_from(["http://", "unix://", "/", ":", "a", "80", "[", "::1]", "@", "\n", " "]), max_size=6))
def test_any_address_is_refused_or_gives_a_clean_url(pieces):
    with contextlib.suppress(SettingsError):
        url = parse_address("".join(pieces), "address", 8500, False).url
        assert url.startswith("http://") and url.split() == [url]
