"""A client for Bazel's HTTP cache protocol. Any trouble costs one warning and a bounded delay, never the build."""

import atexit
import functools
import hashlib
import io
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urlsplit, urlunsplit

import requests
import urllib3

from ..errors import Error
from ..formats import signing
from ..formats.artifact import OPTIONAL_ROLE
from .project import Project
from .settings import Settings
from .task import PROGRESS_SECONDS

MAX_ENTRY_BYTES = 1 << 20
MAX_BLOB_BYTES = 16 << 30
SLOWEST_BYTES_PER_SECOND = 100_000
_BLOCK_BYTES = 1 << 16
_SIGNATURE, _SIGNATURE_BYTES = "signature", 64
_JSON = "application/json"
_MISSES = (204, 403, 404)  # S3 answers 403 to a reader who may not list the bucket
Result = TypeVar("Result")
Listing = dict[str, tuple[int, str]]


class _Unusable(Exception):
    """One entry cannot be used, but the server works."""


class _Transfer:
    """Counts a call's bytes, which buy it time."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.moved = time.monotonic()
        self.abandoned = False

    def count(self, block: bytes) -> bytes:
        if self.abandoned:
            raise TimeoutError
        self.done, self.moved = self.done + len(block), time.monotonic()
        return block


class _Upload:
    """A length makes requests send Content-Length, which bazel-remote requires."""

    def __init__(self, file: IO[bytes], size: int, transfer: _Transfer) -> None:
        self.file, self.size, self.transfer = file, size, transfer

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        while block := self.file.read(_BLOCK_BYTES):
            yield self.transfer.count(block)


class RemoteCache:
    def __init__(self, project: Project, settings: Settings) -> None:
        self.project, self.settings = project, settings
        try:
            address = urlsplit(settings.remote or "")
            if (
                address.scheme not in ("http", "https")
                or not address.hostname
                or address.port == 0
                or address.query
                or address.fragment
            ):
                raise ValueError
        except ValueError:
            raise Error(
                "TINYGRAD_REMOTE_CACHE is not an HTTP address. Write it like https://host:port/prefix."
            ) from None
        self.url = urlunsplit((address.scheme, address.netloc.rpartition("@")[2], address.path.rstrip("/"), "", ""))
        user = os.environ.get("TINYGRAD_REMOTE_CACHE_USER") or unquote(address.username or "")
        password = os.environ.get("TINYGRAD_REMOTE_CACHE_PASSWORD") or unquote(address.password or "")
        self._login = (user.encode(), password.encode()) if user else None  # else requests reads .netrc
        self._token = os.environ.get("TINYGRAD_REMOTE_CACHE_TOKEN", "").strip()
        self.reads, self.writes = True, settings.remote_write
        self._lost_seconds = 0.0
        self._damaged: set[str] = set()
        self._answers_to_credentials: set[int] = set()
        atexit.register(self._doubt_credentials)

    def fetch(self, key: str, files: Mapping[str, Path], label: str) -> bool:
        return self.reads and bool(
            self._guarded(functools.partial(self._fetch, key, files), f"{label}: downloading", writing=False)
        )

    def store(
        self, key: str, files: Mapping[str, Path], digests: Mapping[str, str], label: str, *, replace: bool
    ) -> bool:
        """Without `replace`, an entry that the server has is left alone."""
        if not (self.reads and self.writes):
            return False
        listing = {role: (path.stat().st_size, digests[role]) for role, path in files.items()}
        if any(size > MAX_BLOB_BYTES for size, _ in listing.values()):  # no build would fetch it
            return False
        signature = (
            signing.sign(self.settings.signing_key, _statement(key, listing)) if self.settings.signing_key else None
        )
        return bool(
            self._guarded(
                functools.partial(self._store, key, files, listing, signature, replace),
                f"{label}: uploading",
                writing=True,
            )
        )

    def _guarded(
        self, call: Callable[[requests.Session, _Transfer], Result], label: str, *, writing: bool
    ) -> Result | None:
        """The call gets a thread, because a socket's timeout bounds neither a name look-up nor a trickle."""
        transfer, outcome = _Transfer(), Future[Result]()

        def work() -> None:
            try:
                with requests.Session() as session:
                    session.auth = self._bearer if self._token else self._login  # type: ignore[assignment]
                    outcome.set_result(call(session, transfer))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        started = reported = time.monotonic()
        try:
            while True:
                try:
                    return outcome.result(timeout=0.1)
                except TimeoutError:
                    now = time.monotonic()
                    lost = max(now - started - transfer.done / SLOWEST_BYTES_PER_SECOND, now - transfer.moved)
                    if outcome.done() or not self.reads or self._lost_seconds + lost > self.settings.remote_seconds:
                        raise
                    if now - reported >= PROGRESS_SECONDS / 5:
                        self.project.say(f"  {label}, {transfer.done >> 20} of {transfer.total >> 20} MiB")
                        reported = now
        except _Unusable as cause:
            self._warn(f"{cause}. Compiling instead")
        except requests.HTTPError as error:
            status = error.response.status_code
            hint = "; check the credentials" if status in (401, 403) else ""
            self._warn(
                f"answered {status} to {'an upload' if writing else 'a download'}{hint}. "
                f"Going on without {'uploads' if writing else 'it'}"
            )
            self.reads, self.writes = self.reads and writing, False
        except (requests.RequestException, TimeoutError, ValueError) as error:
            # Only the kind of failure is told: its text may quote a header.
            causes = {
                requests.exceptions.SSLError: "failed TLS verification",
                requests.Timeout: "is too slow",
                TimeoutError: "is too slow",
            }
            # requests reports a body that stalls as a ConnectionError, raised while it handles the timeout.
            if isinstance(error.__context__, urllib3.exceptions.ReadTimeoutError):
                error = TimeoutError()
            trouble = next((text for kind, text in causes.items() if isinstance(error, kind)), "is down, or broke off")
            self._warn(f"{trouble}. Going on without it")
            self.reads = False
        finally:
            transfer.abandoned = True
            self._lost_seconds += max(time.monotonic() - started - transfer.done / SLOWEST_BYTES_PER_SECOND - 1, 0)
        return None

    def _warn(self, text: str) -> None:
        self.project.say_once(f"warning: the remote cache {self.url} {text}.", topic="remote cache")

    def _doubt_credentials(self) -> None:
        """One 403 can be a miss or a refusal. Only the whole build's answers hint at which."""
        if self._answers_to_credentials == {403}:
            self._warn("answered 403 to every request. Unless that is its answer to a miss, check the credentials")

    def _bearer(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _request(self, session: requests.Session, method: str, path: str, **options: Any) -> requests.Response | None:
        """None is a miss."""
        response = session.request(
            method,
            f"{self.url}/{path}",
            timeout=self.settings.remote_seconds,
            stream=True,
            allow_redirects=method != "PUT",
            **options,
        )
        if "Authorization" in response.request.headers:
            self._answers_to_credentials.add(response.status_code)
        if response.status_code in _MISSES and method != "PUT":
            return None
        if response.status_code >= 300:
            raise requests.HTTPError(response=response)
        return response

    def _fetch(self, key: str, files: Mapping[str, Path], session: requests.Session, transfer: _Transfer) -> bool:
        response = self._request(session, "GET", f"ac/{key}", headers={"Accept": _JSON})
        if response is None:
            return False
        listing = _listing_in(response, transfer)
        files = {role: path for role, path in files.items() if role in listing or role != OPTIONAL_ROLE}
        if listing.keys() - {_SIGNATURE} != files.keys():
            raise _Unusable("holds a damaged entry")
        if trusted := self.settings.trusted_key:
            signature = io.BytesIO()
            if listing.get(_SIGNATURE, (0,))[0] == _SIGNATURE_BYTES:
                self._download(session, transfer, *listing[_SIGNATURE], signature)
            if not signing.is_signed(
                trusted, _statement(key, {role: listing[role] for role in files}), signature.getvalue()
            ):
                raise _Unusable(
                    f"holds an entry that is unsigned, altered, or not signed for {trusted.name}, so it is refused"
                )
        transfer.total = sum(size for size, _ in listing.values())
        for role, path in files.items():
            with path.open("wb") as file:
                self._download(session, transfer, *listing[role], file)
        return True

    def _download(
        self, session: requests.Session, transfer: _Transfer, size: int, digest: str, file: IO[bytes]
    ) -> None:
        response = self._request(session, "GET", f"cas/{digest}")
        if response is None:
            raise _Unusable("lacks the content of an entry")
        found = hashlib.sha256()
        for block in response.iter_content(_BLOCK_BYTES):
            found.update(transfer.count(block))
            if file.write(block) and file.tell() > size:
                break
        if (file.tell(), found.hexdigest()) != (size, digest):
            self._damaged.add(digest)
            raise _Unusable("holds damaged content")

    def _store(
        self,
        key: str,
        files: Mapping[str, Path],
        listing: Listing,
        signature: bytes | None,
        replace: bool,
        session: requests.Session,
        transfer: _Transfer,
    ) -> bool:
        if not replace and self._request(session, "HEAD", f"ac/{key}", headers={"Accept": _JSON}) is not None:
            return False
        contents: dict[str, Callable[[], Any]] = {
            role: functools.partial(path.open, "rb") for role, path in files.items()
        }
        if signature:
            listing = {**listing, _SIGNATURE: (len(signature), hashlib.sha256(signature).hexdigest())}
            contents[_SIGNATURE] = functools.partial(io.BytesIO, signature)
        transfer.total = sum(size for size, _ in listing.values())
        for role, (size, digest) in listing.items():
            present = None if digest in self._damaged else self._request(session, "HEAD", f"cas/{digest}")
            if present is None or present.headers.get("Content-Length", str(size)) != str(size):
                with contents[role]() as file:
                    self._request(session, "PUT", f"cas/{digest}", data=_Upload(file, size, transfer))
        outputs = [
            {"path": role, "digest": {"hash": digest, "sizeBytes": str(size)}}
            for role, (size, digest) in listing.items()
        ]
        self._request(
            session, "PUT", f"ac/{key}", data=json.dumps({"outputFiles": outputs}), headers={"Content-Type": _JSON}
        )
        return True


def _statement(key: str, listing: Listing) -> bytes:
    """The key is signed too, so that a signed entry cannot be moved to another model's place."""
    return json.dumps(["scons-tinygrad cache entry", 1, key, listing], sort_keys=True).encode()


def _listing_in(response: requests.Response, transfer: _Transfer) -> Listing:
    text = b""
    for block in response.iter_content(_BLOCK_BYTES):
        text += transfer.count(block)
        if len(text) > MAX_ENTRY_BYTES:
            break
    try:
        listing = {
            item["path"]: (int(item["digest"]["sizeBytes"]), item["digest"]["hash"])
            for item in json.loads(text)["outputFiles"]
        }
        if not all(
            0 < size <= MAX_BLOB_BYTES and re.fullmatch("[0-9a-f]{64}", digest) for size, digest in listing.values()
        ):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise _Unusable("holds a damaged entry") from None
    return listing


_clients: dict[object, RemoteCache] = {}
_creating = threading.Lock()


def of(project: Project, settings: Settings) -> RemoteCache:
    """One client for each server, so that the whole build shares its patience."""
    identity = settings.remote, settings.remote_write, settings.signing_key, settings.trusted_key
    with _creating:
        if identity not in _clients:
            _clients[identity] = RemoteCache(project, settings)
        return _clients[identity]
