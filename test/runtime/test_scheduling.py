import os

import pytest

from tilewright_runtime.backends.iree.scheduling import wait_politely


def policy():
    return os.sched_getscheduler(0)


@pytest.fixture(autouse=True)
def default_policy():
    try:
        for each in (os.SCHED_BATCH, os.SCHED_OTHER):
            os.sched_setscheduler(0, each, os.sched_param(0))
    except (AttributeError, OSError):
        pytest.skip("this system has no batch policy")


def test_a_caller_waits_under_the_batch_policy():
    seen = []
    wait_politely(lambda: seen.append(policy()))()
    assert (seen, policy()) == ([os.SCHED_BATCH], os.SCHED_OTHER)


def test_the_policy_comes_back_after_a_failure():
    with pytest.raises(ZeroDivisionError):
        wait_politely(lambda: 1 / 0)()
    assert policy() == os.SCHED_OTHER


def test_a_policy_that_the_user_chose_stays():
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    wait_politely(lambda: None)()
    after = policy()
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    assert after == os.SCHED_BATCH
