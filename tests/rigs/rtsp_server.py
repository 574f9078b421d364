"""`rtsp_server.py PORT LOGIN NAME=FILE...`: GStreamer's RTSP server, as a camera on loopback.

Each FILE is an MP4 of H.264, played from its start to each client. It runs on Debian's Python.
"""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

port, login, *clips = sys.argv[1:]
Gst.init(None)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
auth, token = GstRtspServer.RTSPAuth(), GstRtspServer.RTSPToken()
token.set_string("media.factory.role", "viewer")
auth.add_basic(GstRtspServer.RTSPAuth.make_basic(*login.split(":", 1)), token)
server.set_auth(auth)
for name, path in (clip.split("=", 1) for clip in clips):
    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(f'( filesrc location="{path}" ! qtdemux ! rtph264pay name=pay0 pt=96 )')
    rights = "viewer, media.factory.access=(boolean)true, media.factory.construct=(boolean)true"
    factory.add_role_from_structure(Gst.Structure.new_from_string(rights))
    server.get_mount_points().add_factory(f"/{name}", factory)
if not server.attach():
    sys.exit("the port is taken")
print("ready", flush=True)
GLib.MainLoop().run()
