import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traindbg.core.records import EndpointSize
from traindbg.endpoints.endpoint import Counters, Endpoint, Policy
from traindbg.endpoints.registry import Endpoints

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


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(Policy),
    st.integers(1, 5),
    st.lists(st.sampled_from(["take", "take_all", "wake"]) | st.integers(0, 14), max_size=40),
)
def test_any_mix_of_puts_and_takes_behaves_as_a_bounded_list(policy, depth, moves):
    endpoint = Endpoint("any", depth=depth, byte_budget=10, policy=policy, max_wait=0)
    held, lost = [], 0

    def fits(size):
        return not held or (len(held) < depth and sum(each for _, each in held) + size <= 10)

    for item in enumerate(moves):
        move = item[1]
        if move == "take":
            assert endpoint.take() == (held.pop(0) if held else None)
        elif move == "take_all":
            assert endpoint.take_all() == held
            held = []
        elif move == "wake":
            endpoint.wake()
        else:
            while policy is Policy.OVERWRITE and not fits(move):
                del held[0]
                lost += 1
            assert endpoint.put(item, move) == fits(move)
            held, lost = ([*held, item], lost) if fits(move) else (held, lost + 1)
        counters = endpoint.counters
        assert (endpoint.peek_all(), endpoint.is_empty) == (held, not held)
        assert (counters.fill_bytes, counters.drops) == (sum(size for _, size in held), lost)


@pytest.mark.parametrize("depth", [1, 1000])
def test_a_waiting_taker_gets_every_producers_items_in_order(depth):
    endpoint = Endpoint("control", depth=depth, max_wait=FOREVER)

    def produce(name):
        for number in range(100):
            endpoint.put((name, number))

    for name in "abc":
        threading.Timer(0.01, produce, [name]).start()
    taken = [endpoint.take(FOREVER) for _ in range(300)]
    assert sorted(taken, key=lambda item: item[0]) == [(name, number) for name in "abc" for number in range(100)]
    assert endpoint.take(0.01) is None


def test_a_jobs_endpoints_have_the_users_sizes_and_show_their_losses():
    endpoints = Endpoints({"recent": EndpointSize(depth=2)})
    for number in range(5):
        endpoints.open("recent").put(number, 10)
    states = {state.pop("name"): state for state in endpoints.describe()}
    assert list(states["recent"].values()) == ["OVERWRITE", "default", 2, 64 << 20, 2, 20, 0, 3]
    assert [states[name]["action"] for name in ("control", "status", "sched")] == ["control", "status", "sched"]
    assert Endpoints().open("recent").is_empty
