"""Run a model forward, backward or through a few steps of training."""

import copy

import torch
from torch.nn import functional as F

from tests.corpus.variant import Unsuitable

CLASSES = 16  # every model returns scores of shape (batch, tokens, at least CLASSES)
BATCH = 4


def of_function(v, function, *inputs):
    """Return what computes the function's output, and in some pairs its gradients too."""
    phase = v.pick("phase", "forward", "forward", "backward")

    def run():
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        with v.autocast(), torch.set_grad_enabled(phase == "backward"):
            output = function(*leaves)
        if phase == "forward":
            return output
        weights = (torch.arange(output.numel()) % 7 - 2.5).view(output.shape)
        (output.float() * weights).sum().backward()
        return output.detach(), [x.grad for x in leaves if x.grad is not None]

    return run


def of_model(v, model_class, phases=("forward", "forward", "backward", "training")):
    """Return what runs a model. Its class takes the variant, and has a method `inputs`."""
    model = v.convert(model_class(v)).eval()
    inputs = v.cast(model.inputs())
    labels = torch.randint(CLASSES, (BATCH, model.tokens))
    labels[0, model.tokens // 2 :] = -100
    phase = v.pick("phase", *phases)

    def forward():
        with torch.inference_mode() if v.alt("inference_mode") else torch.no_grad(), v.autocast():
            return model(inputs)

    def backward():
        model.zero_grad()
        loss = accumulate(v, model, inputs, labels)
        return loss, {name: _gradient(p) for name, p in model.named_parameters()}

    def training():
        return train(v, copy.deepcopy(model, {id(v): v}), inputs, labels)

    return {"forward": forward, "backward": backward, "training": training}[phase]


def _gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def accumulate(v, model, inputs, labels):
    pieces = 2 if v.alt("micro_batches") else 1
    total = 0
    for x, y in zip(inputs.chunk(pieces), labels.chunk(pieces), strict=True):
        with v.autocast():
            scores = model(x)
        scores, y = scores.flatten(0, 1).float(), y.flatten()
        if v.bug("label_smoothing"):
            loss = F.cross_entropy(scores, y, reduction="sum", label_smoothing=v.factor - 1)
        elif v.alt("log_softmax"):
            loss = F.nll_loss(scores.log_softmax(-1), y, reduction="sum")
        else:
            loss = F.cross_entropy(scores, y, reduction="sum")
        if v.bug("mean_of_means"):
            loss = loss / ((y >= 0).sum() * pieces)
        else:
            loss = loss / (labels.numel() if v.bug("counts_padding") else (labels >= 0).sum())
        loss.backward()
        total = total + loss.detach()
    return total


def train(v, model, inputs, labels):
    parameters = list(model.parameters())
    optimizer = make_optimizer(v, parameters)
    clips = v.pick("clips", False, True)
    for step in range(v.pick("steps", 2, 3)):
        late = v.bug("schedule_off_by_one", at=r"optimizer\.step")
        optimizer.param_groups[0]["lr"] = 0.02 * 0.9 ** (step + late)
        if not v.bug("no_zero_grad", at=r"\.backward\("):
            optimizer.zero_grad(set_to_none=not v.alt("zero_in_place"))
        accumulate(v, model, inputs.roll(step, 0), labels)
        if clips and not v.bug("no_clipping"):
            torch.nn.utils.clip_grad_norm_(parameters, 0.5, foreach=v.alt("foreach_clip"))
        optimizer.step()
    return {name: p.detach() for name, p in model.named_parameters()}


def make_optimizer(v, parameters):
    options = {"foreach": v.alt("foreach")}
    options["weight_decay"] = 0.2 if v.bug("weight_decay", at=r"optimizer\.step") else 0.1
    if v.pick("optimizer", "SGD", "AdamW") == "SGD":
        # Never fused: in PyTorch 2.13 on the CPU, that skips most elements in half precision.
        nesterov = v.bug("nesterov", at=r"optimizer\.step")
        return torch.optim.SGD(parameters, momentum=0.9, nesterov=nesterov, **options)
    if v.precision == "float16":
        raise Unsuitable("Adam's second moment underflows in float16, so this is not sound code")
    # CUDA's fused kernel reads its step count as float32, and the exact run would widen that.
    if v.alt("fused_optimizer") and not (v.exact and parameters[0].is_cuda):
        options |= {"fused": True, "foreach": False}
    beta = 0.95 if v.bug("beta2", at=r"optimizer\.step") else 0.999
    kind = torch.optim.Adam if v.bug("coupled_decay", at=r"optimizer\.step") else torch.optim.AdamW
    return kind(parameters, betas=(0.9, beta), eps=1e-3, **options)
