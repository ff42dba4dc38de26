"""What the private names for watching operations are assumed to do."""

import torch

from stretto.runtime import modes


def test_a_mode_sees_each_operator_and_what_it_writes():
    x, y, mean, variance, written = torch.ones(3, 2), torch.ones(3, 2), torch.zeros(2), torch.ones(2), []

    class Watch(modes.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            written.extend(modes.written_arguments(op, args, kwargs or {}))
            return op(*args, **(kwargs or {}))

    with Watch():
        torch.add(x, x.mul_(2), out=y)
        torch.nn.functional.batch_norm(x, mean, variance, training=True)
    assert list(map(id, written)) == list(map(id, (x, y, mean, variance)))


def test_tensors_are_found_and_replaced_at_any_depth():
    nested = ([torch.ones(1), 2], {"a": (torch.zeros(1),)})
    assert modes.tensors_in(modes.with_tensors(lambda x: x + 1, nested)) == [2, 1]


def test_a_subclass_can_act_as_a_plain_tensor():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Marked)
    with modes.as_plain_tensors():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is Marked
