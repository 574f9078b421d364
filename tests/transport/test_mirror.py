import asyncio

from modeldrop.protocol.schema import digest_of
from modeldrop.transport.mirror import Mirror
from rigs.nginx import Nginx


def test_mirror_that_refuses_urllibs_user_agent_serves_us(tmp_path):
    nginx, digest = Nginx(tmp_path / "nginx"), digest_of(b"release")
    (nginx.root / digest).write_bytes(b"release")
    nginx.start('if ($http_user_agent !~ "^modeldrop/[0-9]") { return 403; }')
    try:
        assert asyncio.run(Mirror(nginx.url, nginx.ca_file).read(digest)) == b"release"
    finally:
        nginx.stop()
