"""Prints the novels in the Rdata.rdb of R's janeaustenr package as plain text, without R.

The file is a row of zlib streams, each after its 4-byte length when unpacked. A stream holds one
character vector in R's XDR serialisation: a novel, with a string for each line.
"""

import io
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

STRING, STRING_VECTOR = 9, 16  # R's CHARSXP and STRSXP, in the low byte of an object's flags.
LATIN_1 = 1 << 14


def streams(data: bytes) -> Iterator[bytes]:
    while data:
        inflater = zlib.decompressobj()
        stream = inflater.decompress(data[4:])
        if len(stream) != int.from_bytes(data[:4], "big"):
            raise ValueError("a stream is cut short")
        yield stream
        data = inflater.unused_data


def lines(stream: bytes) -> Iterator[str]:
    reader = io.BytesIO(stream)

    def integer() -> int:
        return int(struct.unpack(">i", reader.read(4))[0])

    if reader.read(2) != b"X\n":
        raise ValueError("a stream is not in R's XDR format")
    version, _writer, _oldest_reader = integer(), integer(), integer()
    if version == 3:
        reader.read(integer())  # The name of the writer's encoding.
    if integer() & 0xFF != STRING_VECTOR:
        raise ValueError("a stream holds no character vector")
    for _ in range(integer()):
        flags, size = integer(), integer()
        if flags & 0xFF != STRING:
            raise ValueError("a character vector holds something else")
        if size >= 0:  # R's NA has a size of -1.
            yield reader.read(size).decode("latin-1" if flags & LATIN_1 else "utf-8")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: unpack_novels.py Rdata.rdb > novels.txt")
    try:
        for stream in streams(Path(sys.argv[1]).read_bytes()):
            sys.stdout.buffer.write(("\n".join(lines(stream)) + "\n\n").encode())
    except (OSError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"error: cannot unpack {sys.argv[1]}: {error}")


if __name__ == "__main__":
    main()
