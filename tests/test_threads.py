import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from lumen_id._threads import one_thread


def counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_a_decorated_function_has_one_thread_and_gives_the_others_back():
    with threadpool_limits(2, "blas"):
        limited = one_thread()(counts)
        assert limited() == limited() == {1}
        assert counts() == {2}
