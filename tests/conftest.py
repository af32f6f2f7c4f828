from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """A folder of public agents and logs beside the checkout. They are too large to commit."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "agents").is_dir():
        pytest.skip("the public agents and logs are not beside the checkout")
    return folder
