import pytest

from board.certificates import Authority
from modeldrop.config.keys import generate_key


@pytest.fixture
def system(tmp_path):
    """system({"sys/...": "text"}) is the root of a board that has just those files."""
    roots = (tmp_path / f"root{number}" for number in range(100))

    def make(files):
        root = next(roots)
        root.mkdir()
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    return make


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def public_key(tmp_path):
    generate_key(tmp_path / "signer")
    return tmp_path / "signer.pub"
