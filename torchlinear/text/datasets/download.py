"""Finding a corpus file: in the package, under $TORCHLINEAR_DATA, in the cache, or by a checked download."""

import hashlib
import io
import os
import sys
import zipfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torchlinear.text.files import replacing

DEFAULT_MIRROR = "https://raw.githubusercontent.com"
MAX_DOWNLOAD_BYTES = 256 << 20
_TIMEOUT_SECONDS = 60
_PACKAGE = Path(__file__).parent


class Address(NamedTuple):
    """Where a file is published, and the hash that its content must have."""

    sha256: str
    path: str
    member: str | None = None


@cache
def addresses() -> dict[str, Address]:
    """The address of every file that can be downloaded, by its path in the data folder."""
    rows = [line.split("\t") for line in (_PACKAGE / "addresses.tsv").read_text("utf-8").splitlines()[1:]]
    return {path: Address(*fields) for path, *fields in rows}


def locate(path: str) -> Path:
    """The file at `path` in the data folder, such as "conll2000/train.txt", downloaded if need be.

    The result may be gzipped; `torchlinear.text.readers.read_lines` reads it either way.

    Raises:
        OSError: the file is not here and could not be downloaded, or the download has the wrong hash.
    """
    if path.startswith("sample/") and (_PACKAGE / path).is_file():
        return _PACKAGE / path
    if root := os.environ.get("TORCHLINEAR_DATA"):
        for candidate in (Path(root, path).expanduser(), Path(root, f"{path}.gz").expanduser()):
            if candidate.is_file():
                return candidate
    address = addresses().get(path)
    if address is None:
        raise FileNotFoundError(
            f"{path} is not under $TORCHLINEAR_DATA and has no address to download from; put it there"
        )
    target = _cache_folder() / path
    if not (target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == address.sha256):
        _download(path, address)
    return target


def _cache_folder() -> Path:
    if folder := os.environ.get("TORCHLINEAR_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchlinear"


def _download(path: str, address: Address) -> None:
    import http.client
    import urllib.request

    url = f"{(os.environ.get('TORCHLINEAR_MIRROR') or DEFAULT_MIRROR).rstrip('/')}/{address.path}"
    remedy = f"get the file another way and save it as $TORCHLINEAR_DATA/{path}"
    print(f"Downloading {url}", file=sys.stderr)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            download = response.read(MAX_DOWNLOAD_BYTES)
        contents = {path: download} if address.member is None else _members(download, address.path)
    except (OSError, ValueError, EOFError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise OSError(f"could not download {url} ({error}); {remedy}") from error
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    if digests.get(path) != address.sha256:
        found = digests.get(path, "no such file")
        raise OSError(f"{path} from {url} should have the SHA-256 {address.sha256}, got {found}; {remedy}")
    for name, content in contents.items():
        if digests[name] == addresses()[name].sha256:
            target = _cache_folder() / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as draft:
                draft.write_bytes(content)


def _members(download: bytes, published_at: str) -> dict[str, bytes]:
    """Every file that we know in an archive, so that one download serves all splits."""
    contents = {}
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        for path, address in addresses().items():
            if address.path == published_at and address.member in archive.namelist():
                with archive.open(str(address.member)) as member:
                    contents[path] = member.read(MAX_DOWNLOAD_BYTES)
    return contents
