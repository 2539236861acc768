"""A command changes the garbage collector only while it starts."""

import gc

from neurobench_temporal.cli.startup import postpone_full_collection


def test_only_the_first_full_collection_is_postponed(request):
    gc.collect()
    before, usual = gc.get_threshold(), (900, 11, 12)
    request.addfinalizer(lambda: gc.set_threshold(*before))
    gc.set_threshold(*usual)
    postpone_full_collection()
    postpone_full_collection()
    assert gc.get_threshold()[:2] == usual[:2] and gc.get_threshold() != usual
    gc.collect()
    assert gc.get_threshold() == usual
