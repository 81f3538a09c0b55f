import pytest

pytest.register_assert_rewrite("tests.collect.parts", "tests.collect.workers.worker_checks")
