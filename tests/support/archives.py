"""Gzipped tars with any members, including those that `pack` never writes."""

import gzip
import io
import tarfile


def member(name, kind=tarfile.REGTYPE, link="", data=b"", **keys):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.size = kind, link, len(data)
    for key, value in keys.items():
        setattr(info, key, value)
    return info, io.BytesIO(data)


def link(name, target):
    return member(name, tarfile.SYMTYPE, target)


def archive(*members):
    raw = io.BytesIO()
    with tarfile.open(fileobj=raw, mode="w") as tar:
        for info, data in members:
            tar.addfile(info, data)
    return gzip.compress(raw.getvalue(), mtime=0)
