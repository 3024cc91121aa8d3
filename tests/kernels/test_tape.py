"""A tape's bookkeeping, with C's own memory functions in place of a GPU's launches."""

import functools

import pytest
import torch
from support.tapes import launch, note, replay_of

import pentode
from pentode.backends.tape import UnrecordableError, active

KEPT = torch.tensor([7.0, 8.0])


def shuffled(cut, a, absent, b):
    scratch, out = torch.empty(6), torch.empty(6)
    note(scratch[:2], a[cut : cut + 2], launch)
    note(scratch[2:4], KEPT)
    note(scratch[4:], b[:2], launch)
    note(out[:3], scratch[3:])
    note(out[3:], scratch[:3])
    return None, out.view(2, 3)


def test_a_tape_follows_its_inputs_and_makes_new_results():
    same = torch.zeros(4)
    tape = replay_of(shuffled, 1, [same, None, same])
    inputs = [torch.arange(4.0) + 10 * index for index in range(4)]
    (_, first), (nothing, second) = (tape(a.data_ptr(), b.data_ptr()) for a, b in (inputs[:2], inputs[2:]))
    assert (first.tolist(), second.tolist()) == ([[8, 10, 11], [1, 2, 7]], [[8, 30, 31], [21, 22, 7]])
    assert nothing is active.recording is None


def test_failures_are_raised(monkeypatch):
    monkeypatch.setattr("support.tapes.STATUS", 13)
    x = torch.zeros(4)
    with pytest.raises(RuntimeError, match="error 13"):
        replay_of(shuffled, 0, [x, None, x])(x.data_ptr(), x.data_ptr())
    with pytest.raises(pentode.PentodeError, match="share a device"):
        replay_of(shuffled, 1, [x, None, x.to("meta")])


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("add", lambda x, scratch, out: x + 1),
        ("cat", lambda x, scratch, out: torch.cat([KEPT, x])),
        ("contiguous", lambda x, scratch, out: x.view(2, 2).T.contiguous()),
        ("zero_", lambda x, scratch, out: scratch[:1].zero_()),
        ("__setitem__", lambda x, scratch, out: out.__setitem__(0, 1)),
        ("neg", lambda x, scratch, out: torch.neg(KEPT, out=out[:2])),
        ("relu", lambda x, scratch, out: torch.nn.functional.relu(out, inplace=True)),
        ("item", lambda x, scratch, out: scratch[0].item()),
        ("randint", lambda x, scratch, out: torch.randint(9, (1,))),
        ("ones", lambda x, scratch, out: note(out, torch.ones(4))),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_operator_that_a_replay_would_leave_out_raises(name, operator):
    def copy(_, x):
        scratch, out = torch.empty_like(x), x.new_empty(4)
        note(scratch, x)
        note(out, scratch)
        operator(x, scratch, out)
        return [out]

    with pytest.raises(UnrecordableError, match=f"uses PyTorch's {name},"):
        replay_of(copy, None, [torch.zeros(4)])
    assert active.recording is None


def test_a_reshape_that_copies_raises():
    def transposed(_, x):
        note(out := x.new_empty(x.numel()), x.T.reshape(-1))
        return [out]

    replay_of(transposed, None, [torch.zeros(1, 3)])
    with pytest.raises(UnrecordableError, match="uses PyTorch's reshape,"):
        replay_of(transposed, None, [torch.zeros(2, 3)])


@pytest.mark.parametrize("view", [lambda x, out: x, lambda x, out: out[1:]])
def test_a_result_may_not_be_part_of_another_tensor(view):
    with pytest.raises(UnrecordableError, match="returns a view"):
        replay_of(lambda _, x: [view(x, x.new_empty(4))], None, [torch.zeros(4)])


def test_a_pass_may_take_views_and_fill_a_cache_with_operators():
    cached = functools.cache(lambda: torch.arange(2.0) * 3 + 1)

    def join(_, x):
        out = x.new_empty(len(x) + 2)
        head, tail = out.split([len(x), 2])
        note(head, x.view(2, -1).T.transpose(0, 1).flatten().contiguous().to(x.dtype))
        note(tail, cached())
        return [out]

    x = torch.arange(4.0)
    assert replay_of(join, None, [x])(x.data_ptr())[0].tolist() == [0, 1, 2, 3, 1, 4]
