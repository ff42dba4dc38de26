import gc

from stretto.runtime.heap import with_short_collections


def test_the_heap_is_frozen_only_while_steps_run():
    frozen = {step: gc.get_freeze_count() for step in with_short_collections(iter([4, 5]))}
    assert list(frozen) == [4, 5]
    assert min(frozen.values()) > 0 == gc.get_freeze_count()
