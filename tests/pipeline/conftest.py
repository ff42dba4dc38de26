from tests.commands.conftest import job, small  # noqa: F401
from tests.commands.test_launch import start  # noqa: F401
