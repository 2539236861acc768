"""The equations of each architecture in plain PyTorch, on the parameters of a built body.

Each maps x [T, B, features] to what the body returns, for LIF neurons and the default surrogate.
"""

import math

import torch
from torch.nn import functional


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, shape, at_zero):
        ctx.save_for_backward(z)
        ctx.shape = shape
        return (z >= 0 if at_zero else z > 0).to(z.dtype)

    @staticmethod
    def backward(ctx, gradient):
        distance = ctx.saved_tensors[0].abs()
        slope = (1 - distance).clamp(min=0) if ctx.shape == "triangle" else distance < 0.5
        return gradient * slope, None, None


def lif(layer, x):
    """Run LIF neurons along the first axis of `x`."""
    neuron, u, s, spikes = layer.neuron, None, None, []
    for row in (x if layer.input is None else layer.input(x)).unbind():
        if u is None:
            u = row
        elif neuron.reset == "hard":
            u = neuron.decay * u * (1 - s) + row
        else:
            u = neuron.decay * u - neuron.threshold * s + row
        s = Spike.apply(u - neuron.threshold, layer.surrogate.name, False)
        spikes.append(s)
    return torch.stack(spikes)


def delay_kernel(layer):
    taps = torch.arange(layer.taps) - layer.taps // 2
    e = torch.exp(-0.5 * ((taps - layer.P[..., None]) / (layer.S.abs()[..., None] + 0.27)) ** 2)
    return layer.W[..., None] * e / (e.sum(-1, keepdim=True) + 1e-7)


def delay(layer, x):
    added = 0 if layer.per_step else (layer.taps - 1) // 2
    padded = functional.pad(x.permute(1, 2, 0), (layer.taps - 1, added))
    return functional.conv1d(padded, delay_kernel(layer)).permute(2, 0, 1)


def dcls_delays(body, x):
    steps = len(x)
    for synapses, norm, layer, dropout in zip(
        body.delays, body.norms, body.layers, body.dropouts, strict=True
    ):
        x = dropout(lif(layer, norm(delay(synapses, x).contiguous())))
    o, outputs = 0, []
    for row in delay(body.readout, x).unbind():
        o = body.output_decay * o + row
        outputs.append(o)
    if not body.reads_last:
        outputs[-steps] = sum(outputs[: len(outputs) - steps + 1])
    return body.logit_dropout(torch.stack(outputs[-steps:]))


def causal_conv(conv, x):
    """Convolve x [..., features, T] causally over time."""
    padded = functional.pad(x.flatten(0, -3), ((conv.kernel_size[0] - 1) * conv.dilation[0], 0))
    y = functional.conv1d(padded, conv.weight, conv.bias, dilation=conv.dilation)
    return y.unflatten(0, x.shape[:-2])


def skip_conv(block, x):
    y = functional.conv1d(x.flatten(0, -3), block.skip.weight[..., None], block.skip.bias)
    return y.unflatten(0, x.shape[:-2])


def tcn(body, x):
    x = x.permute(1, 2, 0)
    for block in body.blocks:
        a = block.dropout(causal_conv(block.first, x).relu())
        c = block.dropout(causal_conv(block.second, a).relu())
        x = (c + (x if block.skip is None else skip_conv(block, x))).relu()
    return x.permute(2, 0, 1)


def spiking_tcn(body, x):
    x = x.permute(1, 2, 0).expand(body.t_in, -1, -1, -1)
    for block in body.blocks:
        a = block.dropout(lif(block.first_neurons, causal_conv(block.first, x)))
        c = block.dropout(lif(block.second_neurons, causal_conv(block.second, a)))
        x = c + (x if block.skip is None else lif(block.skip_neurons, skip_conv(block, x)))
    return x.mean(0).permute(2, 0, 1)


def lstm(body, x):
    for layer, dropout in zip(body.layers, body.dropouts, strict=True):
        h = c = x.new_zeros(x.shape[1], layer.hidden_size)
        outputs = []
        for row in functional.linear(dropout(x), layer.weight_ih_l0, layer.bias_ih_l0).unbind():
            z = row + functional.linear(h, layer.weight_hh_l0, layer.bias_hh_l0)
            i, f, g, o = z.chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        x = torch.stack(outputs)
    return x


def gsn(body, x):
    for layer, dropout in zip(body.layers, body.dropouts, strict=True):
        # The body interleaves the rows of the two halves.
        w, b_w, r, b_r = (
            torch.cat([p[0::2], p[1::2]])
            for p in (*layer.input.parameters(), *layer.recurrent.parameters())
        )
        h = c = x.new_zeros(x.shape[1], layer.spec.size)
        outputs = []
        for row in functional.linear(dropout(x), w, b_w).unbind():
            f, g = (row + functional.linear(h, r, b_r)).chunk(2, -1)
            f = f.sigmoid()
            c = f * c + (1 - f) * g
            h = Spike.apply(c - body.threshold, "triangle", True)
            outputs.append(h)
        x = torch.stack(outputs)
    return x


def embed(body, x):
    """Return the input's embedding plus the position code, as [B, T, width]."""
    x = body.maps[0](x.transpose(0, 1))
    _, steps, n = x.shape
    angle = torch.arange(steps)[:, None] * 10_000 ** (-torch.arange(0, n, 2) / n)
    return x + torch.stack([angle.sin(), angle.cos()], -1).flatten(1)


def heads(block, x):
    return x.unflatten(-1, (block.heads, -1)).transpose(-2, -3)


def transformer(body, x):
    x = embed(body, x)
    for block in body.blocks:
        q, k, v = (heads(block, part) for part in block.projections(x).chunk(3, -1))
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT
        if block.causal:
            scores = scores + torch.full(scores.shape[-2:], -torch.inf).triu(1)
        a = (block.dropout(scores.softmax(-1)) @ v).transpose(-2, -3).flatten(-2)
        z = block.first_norm(x + block.dropout(block.output(a)))
        hidden = block.dropout(block.widen(z).relu())
        x = block.second_norm(z + block.dropout(block.narrow(hidden)))
    return body.norm(x).transpose(0, 1)


def spike_driven_transformer(body, x):
    x = embed(body, x).expand(body.t_in, -1, -1, -1)
    for block in body.blocks:
        s = lif(block.entry, x)
        q, k, v = (heads(block, lif(layer, s)) for layer in (block.q, block.k, block.v))
        a = 0.125 * ((q @ k.mT).tril() @ v if block.causal else q @ (k.mT @ v))
        a = lif(block.attended, a.transpose(-2, -3).flatten(-2))
        z = block.first_norm(s + block.dropout(block.output(a)))
        hidden = block.dropout(lif(block.widen, lif(block.middle, z)))
        x = block.second_norm(z + block.dropout(block.narrow(hidden)))
    return lif(body.last, body.norm(x)).mean(0).transpose(0, 1)


def ssm(body, x):
    x, steps = body.maps[0](x), len(x)
    for block in body.blocks:
        modes, u = block.modes, block.norm(x).permute(1, 2, 0)
        a = torch.complex(-modes.log_damping.exp(), modes.frequency)
        rate = modes.log_dt.exp() * a
        gain = torch.view_as_complex(modes.c) * (rate.exp() - 1) / a
        powers = torch.exp(rate[..., None] * torch.arange(steps))
        kernel = 2 * torch.einsum("nq,nql->nl", gain, powers).real
        spectrum = torch.fft.rfft(u, 2 * steps) * torch.fft.rfft(kernel, 2 * steps)
        w = torch.fft.irfft(spectrum)[..., :steps] + modes.skip[:, None] * u
        x = x + functional.glu(block.mix(block.dropout(functional.gelu(w).permute(2, 0, 1))))
    return x


def transcribe(body):
    """Make a body run its transcription, which carries no state between calls."""
    equations = globals()[body.name.replace("-", "_")]
    body.forward = lambda x, state, lengths: (equations(body, x), None)
    body.last_output = lambda x: equations(body, x)[-1]
    body.chain = lambda: None
