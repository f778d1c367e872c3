"""Recognizes what must not go into an image: keys, passwords and the environment's values."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_SHORTEST = 8  # a shorter value of the environment, such as "1", is anywhere by chance
_UNMISTAKABLE = 24
_MAX_BYTES = 1 << 16  # more than this is a model's data
_MAX_SETTINGS = 100  # a larger dict is a vocabulary, in which any word may be a key
_PASSWORD = r"(password|passwd|passphrase|secret|(api|access|secret|private)[_-]?key)"
_PASSWORD_NAME = re.compile(rf"{_PASSWORD}$", re.I)
# A tokenizer has a pad_token, so these count only with a value that looks random.
_KEY_NAME = re.compile(r"(key|token|auth|authorization|credentials?|pwd)$", re.I)
_RANDOM = re.compile(r"(?=[a-z]{0,15}\d)(?=\d{0,15}[a-z])[a-z\d]{16}|[a-f\d-]{32}", re.I | re.A)
_SETTING = re.compile(r"""([\w-]{1,64})["']?[ \t]*[=:][ \t]*["']?(?!\d+\b)([^\s"',{\[]+)""")
_KNOWN_FORM = re.compile(
    r"""-----BEGIN[ A-Z]*PRIVATE\ KEY | \bBearer\ [\w+/=.~-]{16} | ://[^\s/:@{]+:[^\s/@{]+@
    | \b(sk-[\w-]{20} | hf_[A-Za-z0-9]{30} | gh[pousr]_\w{30} | github_pat_\w{30} | nvapi-[\w-]{30}
        | xox[abp]-[\w-]{10} | AKIA[0-9A-Z]{16} | AIza[\w-]{35} | eyJ[\w-]{10,}\.eyJ)""",
    re.X | re.A,
)


class Credentials:
    """Each method says why something is one, without showing it, or else returns ""."""

    def __init__(self) -> None:
        self._environment = {
            value: name
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST and not os.path.exists(value)  # noqa: PTH110 - any text
        }
        self._unmistakable = [
            value
            for value, name in self._environment.items()
            if len(value) >= _UNMISTAKABLE or _PASSWORD_NAME.search(name) or _KEY_NAME.search(name)
        ]

    def in_variable(self, name: str, value: object) -> str:
        for text in _texts(value):
            if text in self._environment:
                return f"the value of the environment variable {self._environment[text]}"
            if _PASSWORD_NAME.search(name) or (_KEY_NAME.search(name) and _RANDOM.search(text)):
                return f"a credential, to judge by the name {name}"
        return self.in_data(value)

    def in_data(self, part: object) -> str:
        """For each part of a larger value, whose parts are in turn the caller's to visit."""
        if isinstance(part, dict) and len(part) <= _MAX_SETTINGS:
            named = ((k, v) for k, v in part.items() if isinstance(k, str) and _is_key_name(k))
            reasons = (self.in_variable(k, v) for k, v in named if not isinstance(v, dict))
            return next(filter(None, reasons), "")
        for text in _texts(part):
            for value in self._unmistakable:
                if value in text:
                    return f"the value of the environment variable {self._environment[value]}"
            if _KNOWN_FORM.search(text):
                return "text in the form of a key or a password"
        return ""

    def in_file(self, file: Path) -> str:
        if file.stat().st_size > _MAX_BYTES:
            return ""
        text = file.read_text("utf-8", "replace")
        settings = {name: value for name, value in _SETTING.findall(text) if _is_key_name(name)}
        return self.in_data(settings) or self.in_data(text)


def _is_key_name(name: str) -> bool:
    return bool(_PASSWORD_NAME.search(name) or _KEY_NAME.search(name))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, bytes) and 0 < len(value) <= _MAX_BYTES:
        yield value.decode(errors="replace")
    elif isinstance(value, tuple):
        for each in value:
            yield from _texts(each)
