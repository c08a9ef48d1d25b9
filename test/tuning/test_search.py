"""Which candidate comes next."""

from collections import Counter
from dataclasses import replace

from tilewright.codegen.spaces.estimates import contraction_cycles
from tilewright.codegen.spaces.space import Setting, Space
from tilewright.schedule.cpu_variants import Access, Outer
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets import CPUS
from tilewright.tuning.search import Experience, Search, next_candidate
from tilewright.tuning.tasks import Task


class Priced(Space):
    """The model expects a plan to take a thousandth of its `vectors`."""

    def allows(self, plan):
        return True

    def changes(self, plan, setting):
        return [(f"{x} vectors", FusionSchedule(vectors=x)) for x in (2000, *range(1040, 960, -1))]

    def estimate(self, plan, setting):
        return plan.vectors / 1000

    record = _from_fields = None


def search(seconds):
    return Search(
        Task(
            Priced("workload", FusionSchedule(vectors=1000)), Setting([], 2), None, [], seconds, 0
        ),
        [],
    )


def test_the_model_orders_the_candidates_and_drops_the_hopeless():
    searches, experience = [search(1)], Experience()
    tried = [x.plan.vectors for x in iter(lambda: next_candidate(searches, experience), None)]
    assert tried == [x for x in range(961, 1041) if x != 1000]


def test_the_kernel_that_takes_longer_gets_more_tries():
    searches, experience = [search(1), search(8)], Experience()
    tries = Counter(next_candidate(searches, experience).search for _ in range(40))
    assert tries[searches[1]] > 3 * tries[searches[0]] > 0


def test_the_model_prices_a_starved_tile_and_an_idle_worker():
    def cycles(path, jobs):
        return contraction_cycles(path, (1, 480, 480, 256), jobs, 2, CPUS["x86-64-v4"])

    path = Outer(8, 48, 240, 480, 256, lhs=Access.IN_PLACE, rhs=Access.IN_PLACE)
    assert cycles(replace(path, mr=2, nr=16), (1, 2, 1)) > 2 * cycles(path, (1, 2, 1))
    assert cycles(path, (1, 1, 1)) > 1.8 * cycles(path, (1, 2, 1))
