import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traindbg.endpoints.endpoint import Counters, Endpoint, Policy

FOREVER = 600.0


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(Policy), st.integers(1, 5), st.lists(st.none() | st.integers(0, 14), max_size=40))
def test_order_and_bounds_hold_and_every_loss_is_counted(policy, depth, sizes):
    endpoint = Endpoint("stats", depth=depth, byte_budget=10, policy=policy, max_wait=0)
    taken = []
    for number, size in enumerate(sizes):
        if size is None:
            taken += endpoint.take_all()
            continue
        endpoint.put(number, size)
        counters = endpoint.counters
        assert counters.fill <= depth
        assert counters.fill_bytes <= 10 or counters.fill == 1
    taken += endpoint.take_all()
    assert taken == sorted(set(taken))
    assert len(taken) + endpoint.counters.drops == sum(size is not None for size in sizes)


@pytest.mark.parametrize(("policy", "kept"), [(Policy.FIFO, [0, 1]), (Policy.OVERWRITE, [3, 4])])
def test_the_policy_decides_what_a_full_endpoint_keeps(policy, kept):
    endpoint = Endpoint("recent", depth=2, policy=policy, max_wait=0)
    for number in range(5):
        endpoint.put(number)
    assert endpoint.take_all() == kept


def test_a_stalled_consumer_costs_one_wait():
    endpoint = Endpoint("stats", depth=1, max_wait=0.01)
    assert [endpoint.put(number, 3) for number in range(4)] == [True, False, False, False]
    assert endpoint.counters == Counters(fill=1, fill_bytes=3, waits=1, drops=3)
    endpoint.take_all()
    assert [endpoint.put(number) for number in range(2)] == [True, False]
    assert endpoint.counters.waits == 2


def test_a_forced_item_passes_the_bounds():
    endpoint = Endpoint("stats", depth=1, max_wait=FOREVER)
    endpoint.put("row")
    assert endpoint.put("marker", force=True)
    assert endpoint.take_all() == ["row", "marker"]


def test_a_sleeping_consumer_is_woken_before_anything_is_lost():
    endpoint = Endpoint("stats", depth=4, max_wait=FOREVER)
    taken = []

    def consume():
        while len(taken) < 500:
            taken.extend(endpoint.take_all(after=FOREVER))

    consumer = threading.Thread(target=consume, daemon=True)
    consumer.start()
    assert all(endpoint.put(number) for number in range(500))
    endpoint.wake()
    consumer.join()
    assert taken == list(range(500))
