from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.execution.ready_queue import ReadyQueue
from tests.execution.fakes import key


@given(st.lists(st.tuples(st.lists(st.integers(0, 20), max_size=3), st.booleans()), max_size=20))
def test_a_stage_is_offered_after_its_parents_unless_an_ancestor_failed(shape):
    stages = [
        PlannedStage(key=key(index), label="", parents=[key(each % index) for each in parents if index])
        for index, (parents, _) in enumerate(shape)
    ]
    failing = {key(index) for index, (_, fails) in enumerate(shape) if fails}
    doomed = set()
    for stage in stages:
        if (failing | doomed) & set(stage.parents):
            doomed.add(stage.key)

    queue = ReadyQueue(stages, {stage.key: 1.0 for stage in stages})
    parents = {stage.key: set(stage.parents) for stage in stages}
    finished, skipped = set(), []
    while queue:
        taken = queue.take()
        assert parents[taken] <= finished
        if taken in failing:
            skipped += queue.fail(taken)
        else:
            finished.add(taken)
            queue.finish(taken)
    assert sorted(skipped) == sorted(doomed)
    assert finished == set(parents) - failing - doomed
