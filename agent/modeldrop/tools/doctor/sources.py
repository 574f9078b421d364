"""Takes one frame, or some sound, from each source, with the reader that the daemon uses."""

import asyncio
from pathlib import Path

from modeldrop.config.loading import read_secret
from modeldrop.config.settings import Config
from modeldrop.config.sources import Address
from modeldrop.device.sources import process
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.reader.messages import Kind, Opened, Picture, Sound, Want
from modeldrop.tools.doctor.findings import Finding, failed, ok

_TIMEOUTS = 3
_LOCAL_REMEDY = "check its name; only one program can read a device, so stop the service first"


async def check_sources(config: Config) -> list[Finding]:
    names = {stream.source: stream.name for stream in config.streams if stream.source}
    files = {s.source: s.password_file for s in reversed(config.streams) if s.password_file}
    checks = (
        _check(config, str(name), Address.parse(text), files.get(text))
        for text, name in names.items()
    )
    return await asyncio.gather(*checks)


async def _check(
    config: Config, name: str, address: Address, password_file: Path | None
) -> Finding:
    title = f"{name} ({address.shown})"
    try:
        if password_file:
            address = address.with_password(read_secret(password_file, "the password"))
        async with process.started(address, config.limits, []) as reader:
            while not isinstance(opened := (await reader.receive())[0], Opened):
                pass
            async with asyncio.timeout(_TIMEOUTS * config.limits.source_timeout_s):
                return ok("source", f"{title} {await _sample(reader, opened)}")
    except TimeoutError:
        why = "nothing that it sends can be decoded"
        return failed("source", f"{title}: {why}", "set the camera to H.264, H.265 or MJPEG")
    except ModeldropError as error:
        return failed("source", f"{title}: {error}", _remedy(address, error))


async def _sample(reader: process.Reader, opened: Opened) -> str:
    if opened.is_folder:
        return "is watched for new pictures"
    reader.send(*((Kind.WANT, Want(0.0)) if opened.has_pictures else (Kind.LISTEN, True)))
    while True:
        match (await reader.receive())[0]:
            case Picture(width=width, height=height):
                return f"gave a frame of {width} x {height}"
            case Sound(rate=rate):
                return f"gave sound at {rate} Hz"


def _remedy(address: Address, error: ModeldropError) -> str:
    if error.code == Code.RUNTIME_MISSING:
        return "install the `camera` extra"
    if error.code == Code.BAD_CONFIG:
        return "correct the stream's password_file; to check the system service, use sudo"
    if address.kind in ("rtsp", "http"):
        is_login = error.code == Code.NOT_PERMITTED
        return "correct the URL's user and password" if is_login else "check the URL and the camera"
    if error.code == Code.NOT_PERMITTED:
        return "run doctor with sudo; `modeldrop enroll` gives the service the devices it needs"
    return "check the path" if address.kind == "file" else _LOCAL_REMEDY
