"""Grade `assert_equivalent` on random edits to real models: `python -m tests.corpus.mutants`.

A seed chooses an architecture, a way to batch its data, and an edit or none. New seeds give new
cases, so any change to gpudet can be graded on cases that it was not developed against.
"""

import argparse
import copy
import functools
import random
import warnings
from collections import Counter
from contextlib import nullcontext, suppress

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pytest_gpudet._assertions.equivalence import compared
from pytest_gpudet._report.parting import describe
from tests.corpus.mutants.edits import edits_for

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
_SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES |= {"mamba_chunk_size": 4}  # or the 8 tokens are padded to 256
_MOST_WEIGHTS = 10**6  # a model that ignores those sizes has more
_SOUND_SHARE, _TRIES = 0.15, 8
_AGREED, _SMALLEST = 1e-5, 1e-4  # in a separate run in float64, which has some ops in float32


@torch.no_grad()
def whole(model, ids):
    return model(ids, use_cache=False).logits


@torch.no_grad()
def decoded(model, ids):
    output = model(ids[:, :4], use_cache=True)
    logits = [output.logits]
    for token in ids[:, 4:].split(1, 1):
        output = model(token, past_key_values=output.past_key_values, use_cache=True)
        logits.append(output.logits)
    return torch.cat(logits, 1)


def one_by_one(model, ids):
    return torch.cat([whole(model, each) for each in ids.split(1)])


@torch.no_grad()
def padded(model, ids):
    ids, mask = (torch.nn.functional.pad(each, (3, 0)) for each in (ids, torch.ones_like(ids)))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits[:, 3:]


def gradients(model, ids, pieces=1):
    model.zero_grad()
    for piece in ids.chunk(pieces):
        logits = model(piece, use_cache=False).logits
        (logits.float().log_softmax(-1)[..., 5].mean() / pieces).backward()
    return {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


def accumulated(model, ids):
    return gradients(model, ids, 2)


_WAYS = whole, decoded, decoded, one_by_one, padded, accumulated


def _model(family):
    config = transformers.AutoConfig.for_model(family, **_SIZES)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    if outline.num_parameters() > _MOST_WEIGHTS:
        raise ValueError(f"{family} is too large")
    return transformers.AutoModelForCausalLM.from_config(config, **eager).bfloat16().eval()


@functools.cache
def _families():
    found = []
    for family in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        with suppress(Exception):
            whole(_model(family), torch.randint(3, 64, (2, 8)))
            found.append(family)
    return found


def _distance(a, b):
    a, b = (torch.cat([*map(torch.ravel, x.values())]) if type(x) is dict else x for x in (a, b))
    return float((a - b).double().norm() / a.double().norm())


def _draw(seed):
    """Return a description, two functions and the edit. It raises if the seed gives no case."""
    choices, families = random.Random(seed), _families()
    torch.manual_seed(seed)
    family, way = choices.choice(families), choices.choice(_WAYS)
    is_sound, first = choices.random() < _SOUND_SHARE, gradients if way is accumulated else whole
    model, ids = _model(family), torch.randint(3, 64, (2, 8))
    wide = copy.deepcopy(model).double()
    if not _distance(truth := first(wide, ids), way(wide, ids)) < _AGREED:
        raise ValueError("the model does not give the same result in this way")
    edit, applied, edits = None, nullcontext, edits_for(lambda: way(model, ids))
    for _ in range(0 if is_sound else _TRIES):
        with suppress(Exception), (applied := (edit := choices.choice(edits)).applied())():
            way(model, ids)
            if _SMALLEST < _distance(truth, way(wide, ids)) < 10:
                break
    else:
        if not is_sound:
            raise ValueError("no edit changes the result")

    def second():
        with applied():
            return way(model, ids)

    return f"{family}, {way.__name__}, {edit or 'sound'}", lambda: first(model, ids), second, edit


def _grade(parting, edit):
    if parting.verdict == "undecided":
        return "undecided"
    if edit is None:
        return "false alarm" if parting.verdict == "differs" else "right pass"
    if parting.verdict != "differs":
        return "false pass"
    if not set(edit.sites()).isdisjoint(parting.place.stack):
        return "right line"
    if not set(edit.sites()).isdisjoint(parting.lines):
        return "listed line"
    if not parting.place.stack:
        return "missing line"
    return "wrong line" if parting.is_confirmed else "wrong line, hedged"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.corpus.mutants", description=__doc__)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("-v", "--verbose", action="store_true", help="give the wrong messages")
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for seed in range(arguments.start, arguments.stop):
        try:
            description, a, b, edit = _draw(seed)
        except Exception:  # many architectures have no cache, or take no positions
            continue
        parting = compared(a, b)[0]
        counts[grade := _grade(parting, edit)] += 1
        if not grade.startswith("right"):
            print(f"{seed} {grade}: {description}", flush=True)
            print(*[describe(parting), "\n"] * arguments.verbose, end="")
    print(f"In {len(_families())} architectures:")
    print(*(f"  {count} {grade}" for grade, count in counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()
