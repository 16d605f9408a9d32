"""The types of the arguments that describe a record."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

Bytes: TypeAlias = bytes | bytearray | memoryview
Headers: TypeAlias = Mapping[str, Bytes | None] | Iterable[tuple[str, Bytes | None]]
