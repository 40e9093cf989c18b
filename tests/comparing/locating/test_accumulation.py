"""Gradients that are accumulated over micro-batches. The line to blame is marked."""

import copy

import pytest

from tests.comparing.support import AGREES, mark, parting

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn

with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))
    IDS = torch.randperm(40)[:36].view(6, 6)
IS_COUNTED = torch.arange(6) < torch.tensor([[6], [5], [2], [3], [6], [1]])


def losses(model, ids):
    logits = model(ids).flatten(0, 1)
    return F.cross_entropy(logits, ids.flatten() % 16, reduction="none").view(ids.shape)


def at_once(model):
    ((losses(model, IDS) * IS_COUNTED).sum() / IS_COUNTED.sum()).backward()


def accumulated(model, fault=None):
    losses(model, IDS).sum().backward()  # a warm-up, which is rightly thrown away
    model.zero_grad()
    for start in (0, 2) if fault == "skipped" else (0, 2, 4):
        if fault == "zeroed":
            model.zero_grad()
        weights = IS_COUNTED[:2] if fault == "mask" else IS_COUNTED[start : start + 2]
        total = (losses(model, IDS[start : start + 2]) * weights).sum()  # loss
        count = IS_COUNTED.sum() + (0.01 if fault == "guard" else 0)  # count
        (total / count).backward()  # backward


def gradients(backward, *args):
    backward(model := copy.deepcopy(MODEL).bfloat16(), *args)
    return [each.grad for each in model.parameters()]


def test_accumulation_agrees_with_one_batch():
    assert parting(lambda: gradients(at_once), lambda: gradients(accumulated)).verdict in AGREES


@pytest.mark.parametrize(
    ("fault", "line", "words"),
    [
        ("skipped", "backward", "the other run has gradients for data that adds nothing"),
        ("zeroed", "backward", "the other run has gradients for data that adds nothing"),
        ("mask", "loss", "this run has gradients for data that has none"),
        ("guard", "count", ""),
    ],
)
def test_a_fault_of_the_loop_is_not_placed_in_the_model(fault, line, words):
    found = parting(lambda: gradients(at_once), lambda: gradients(accumulated, fault))
    assert mark(found) == line
    assert words in (found.why or "")


def test_a_fault_of_the_model_that_spares_some_tokens_is_not_placed_in_the_loop():
    def capped(model):
        model[2].forward = lambda x: F.gelu(x.clamp(max=1.2))  # capped
        accumulated(model)

    assert mark(parting(lambda: gradients(at_once), lambda: gradients(capped))) == "capped"


def test_a_schedule_that_steps_for_each_piece_is_named_by_its_rate():
    def trained(backward, ticks):
        model = copy.deepcopy(MODEL)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            backward(model)
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(ticks):
                schedule.step()
        return list(model.parameters())

    found = parting(lambda: trained(at_once, 1), lambda: trained(accumulated, 3))
    assert found.remarks[-1].startswith("That step's learning rate is 0.0125, and was 0.05.")
