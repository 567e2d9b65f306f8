"""What the host and `entering` say to each other.

Each frame is a line of text, so it survives ssh's banners and srun's buffers.
"""

import binascii

_MARK = b"\x1e@"
# To the replica
START, INPUT, CLOSE, RESIZE = b"s", b"0", b"c", b"r"
# From it
READY, OUTPUT, ERRORS, EXIT, REFUSED = b"y", b"1", b"2", b"x", b"n"


def encode(kind: bytes, data: bytes = b"") -> bytes:
    return _MARK + kind + binascii.b2a_base64(data)


def decode(line: bytes) -> "tuple[bytes, bytes]":
    """Its kind is empty for a line that is no frame."""
    frame = line.partition(_MARK)[2] if line.endswith(b"\n") else b""
    return frame[:1], binascii.a2b_base64(frame[1:])
