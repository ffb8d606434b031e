"""What of an address may be shown."""

import re

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_PASSWORD = re.compile(r"^[^/:\[]*:(?!\d*[/?#]).*?@", re.DOTALL)
_ON_THE_WEB = re.compile(r"^[^/?#]*@|[?#].*", re.DOTALL)
QUERY = re.compile(r"\?.*=.*", re.DOTALL)  # A bare ? may be a glob's.
_ADDRESS = re.compile(r"[a-zA-Z][a-zA-Z0-9+]{1,15}://\S*")
_LOGIN = re.compile(r"(?<![^\s/])[^\s/:]*:[^\s/]*@")


def is_address(text: str) -> bool:
    return _SCHEME.match(text.lstrip()) is not None


def without_secrets(text: str) -> str:
    """Strip an address of a password before its host, and of a signature after its path."""
    if not is_address(text):
        return text
    scheme, _, rest = text.strip().partition("://")
    # A password may hold any character, which makes the address invalid and no less secret.
    secrets = _ON_THE_WEB if scheme.lower().startswith("http") else QUERY
    return f"{scheme}://{secrets.sub('', _PASSWORD.sub('', rest))}"


def scrubbed(text: str) -> str:
    """Strip the secrets from any address in a config's text, so that a message may quote it."""
    text = _ADDRESS.sub(lambda found: without_secrets(found[0]), without_secrets(text))
    return _LOGIN.sub("", text)
