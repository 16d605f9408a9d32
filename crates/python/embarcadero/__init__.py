"""The client of Embarcadero, a log that gives many writers one total order.

    log = Log.attach("/var/lib/embarcadero")  # or Log.connect("host-1:7400,host-2:7400")
    with log.publisher(client="gateway-1") as publisher:
        publisher.send(b"buy 100 ACME")
    for record in log.reader():
        print(record.stream_seq, record.data)

Each method that can wait has a form for asyncio, whose name ends in `_async`. The exceptions are in
`embarcadero.errors`. Times are in seconds.
"""

from . import errors
from ._log import Log
from ._native import Batch, Cursor, Group, Job, Receipt, Record, Stream
from ._publisher import Publisher
from ._reader import Reader
from ._worker import Worker
from .errors import Error

__all__ = [
    "Batch",
    "Cursor",
    "Error",
    "Group",
    "Job",
    "Log",
    "Publisher",
    "Reader",
    "Receipt",
    "Record",
    "Stream",
    "Worker",
    "errors",
]
