"""H.264 clips, a real RTSP server that plays them, and frames from a real reader."""

import subprocess
import time
from fractions import Fraction
from pathlib import Path
from urllib.parse import quote

import av

from modeldrop.config.settings import Limits
from modeldrop.config.sources import Address
from modeldrop.device.sources.process import started
from modeldrop.reader.messages import FULL_SIZE, Kind, Picture, Want
from modeldrop.worker.decode.image import upright_pixels
from rigs.broker import free_port

PASSWORD = "hun#ter/2@x"
FPS = 25


def clip(path, pictures, seconds):
    """Each picture lasts a second and has its own size. They repeat until `seconds` are over."""
    packets = []
    for picture in pictures:
        codec = av.CodecContext.create("libx264", "w")
        codec.width, codec.height, codec.pix_fmt = *picture.size, "yuv420p"
        codec.time_base, codec.options = Fraction(1, FPS), {"preset": "ultrafast"}
        frame = av.VideoFrame.from_image(picture).reformat(format="yuv420p")
        for frame.pts in range(FPS):
            packets += codec.encode(frame)
        packets += codec.encode(None)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, options={"preset": "ultrafast"})
        stream.width, stream.height = pictures[0].size
        for number in range(seconds * FPS):
            packet = av.Packet(bytes(packets[number % len(packets)]))
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, FPS), 1
            packet.pts = packet.dts = number
            packet.is_keyframe = number % FPS == 0
            file.mux(packet)
    return path


async def frames(source, count, pause_s=0.0, least_side=FULL_SIZE):
    taken = []
    async with started(Address.parse(source), Limits(), []) as reader:
        while len(taken) < count:
            reader.send(Kind.WANT, Want(time.monotonic() + pause_s, least_side))
            while not isinstance((received := await reader.receive())[0], Picture):
                pass
            taken.append(upright_pixels(received[1], "Y4M", 10**6))
    return taken


class RtspServer:
    def __init__(self, **clips):
        self.port = free_port()
        self._clips = [f"{name}={path}" for name, path in clips.items()]
        self.start()

    def url(self, name, password=PASSWORD):
        return f"rtsp://admin:{quote(password, safe='')}@127.0.0.1:{self.port}/{name}"

    def start(self):
        script = Path(__file__).with_name("rtsp_server.py")
        command = ["/usr/bin/python3", "-I", script, str(self.port), f"admin:{PASSWORD}"]
        self.process = subprocess.Popen([*command, *self._clips], stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"ready\n", "run scripts/test, which installs it"

    def kill(self):
        self.process.kill()
        self.process.communicate()
