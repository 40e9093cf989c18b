"""Work for `gpuops.torch` that the tests run on the CPU and on GPUs."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import gpuops.torch as ours

LAYERS = {
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "gru": ("GRU", {}),
    "lstm": ("LSTM", {}),
}


def layer(kind, *sizes, module=ours, **options):
    name, fixed = LAYERS[kind]
    return getattr(module, name)(*sizes, **fixed, **options)


def normal(*shape, dtype=torch.float64, device="cpu"):
    """The same numbers on every device."""
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def flat(value):
    """The float tensors in a result, which may be packed or a state."""
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() else []
    return [tensor for part in value if part is not None for tensor in flat(part)]


def with_gradients(result, *inputs):
    """The result's tensors, and the gradients of `inputs` for seeded gradients of those."""
    outputs, generator = flat(result), torch.Generator().manual_seed(0)
    slopes = [torch.randn(each.shape, generator=generator).to(each) for each in outputs]
    return [
        *(each.detach() for each in outputs),
        *torch.autograd.grad(outputs, flat(inputs), slopes),
    ]


def state_for(net, *batch):
    weight, layers = net.weight_ih_l0, net.num_layers * (1 + net.bidirectional)
    shape = layers, *batch, net.hidden_size
    h, c = (normal(*shape, dtype=weight.dtype, device=weight.device) for _ in range(2))
    return (h, c) if net.mode == "LSTM" else h


def run_dropout(dtype, axes, device):
    x = normal(5, 7, 33, dtype=dtype, device=device)
    return with_gradients(ours.dropout(x.transpose(0, 1), 0.3, axes=axes), x)


def run_sums(dtype, device):
    x, values = (normal(rows, 3, dtype=dtype, device=device) for rows in (40, 700))
    index = torch.randint(-40, 40, (700,)).to(device)
    y = ours.cumsum(ours.index_add(x, index, values), 0)
    return with_gradients([ours.cumsum(y)], x, values)


def run_network(kind, form, device):
    options = {"dropout": 0.3, "bidirectional": True, "batch_first": form == "batch-first"}
    net = layer(kind, 5, 7, 2, **options, device=device)
    x = normal(*(4,) * (1 if form == "unbatched" else 2), 5, dtype=torch.float32, device=device)
    state = state_for(net, *x.shape[1:-1])
    given = pack_padded_sequence(x, [2, 4, 1, 2], enforce_sorted=False) if form == "packed" else x
    return [*net.parameters(), *with_gradients(net(given, state), x, state, [*net.parameters()])]


def run_checkpointed(reentrant, device):
    """Gradients, and the next random numbers. `reentrant` is None for no checkpoint."""
    net = ours.LSTM(3, 4, 2, dropout=0.5, device=device)
    x = normal(5, 2, 3, dtype=torch.float32, device=device)

    def block(x):
        return ours.dropout(net(ours.dropout(x))[0]).square()

    y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
    ours.dropout(y).sum().backward()
    return [y.detach(), x.grad, *(weight.grad for weight in net.parameters()), torch.rand(2)]
