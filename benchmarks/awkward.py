"""Programs that memory bounds, on shapes that suit no tile. Each takes a function that makes random tensors."""

import torch
import torch.nn.functional as F


def group_norm_silu(normal, batch):
    def block(x, gain, bias):
        return F.silu(F.group_norm(x, 32, gain, bias))

    return block, [normal(batch, 320, 64, 64), normal(320), normal(320)]


def group_norm_channels_last(normal, batch):
    block, (x, *rest) = group_norm_silu(normal, batch)
    return block, [x.contiguous(memory_format=torch.channels_last), *rest]


def layer_norm_of_23(normal, batch):
    return lambda x, gain: F.layer_norm(x, [23], gain), [normal(batch * 2**16, 23), normal(23)]


def log_softmax_of_32003(normal, batch):
    return lambda x: x.log_softmax(-1), [normal(batch * 64, 32003)]


def softmax_over_channels(normal, batch):
    return lambda x: x.softmax(1), [normal(batch, 21, 257, 257)]


def masked_mean(normal, batch):
    def pool(x, keep):
        return (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)

    return pool, [normal(batch * 16, 197, 768), normal(batch * 16, 197) > -1]


def five_point_stencil(normal, batch):
    def laplacian(x):
        return x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:] - 4 * x[:, 1:-1, 1:-1]

    return laplacian, [normal(batch, 1025, 1025).float()]


def bilinear_upsampling(normal, batch):
    return lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [normal(batch, 64, 96, 96).float()]


def upsample_and_join(normal, batch):
    def decode(x, skip):
        return torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1)

    return decode, [normal(batch, 128, 40, 40), normal(batch, 96, 80, 80)]


def argmax_of_1001(normal, batch):
    return lambda x: x.argmax(-1), [normal(batch * 4096, 1001)]


PROGRAMS = (
    group_norm_silu,
    group_norm_channels_last,
    layer_norm_of_23,
    log_softmax_of_32003,
    softmax_over_channels,
    masked_mean,
    five_point_stencil,
    bilinear_upsampling,
    upsample_and_join,
    argmax_of_1001,
)
