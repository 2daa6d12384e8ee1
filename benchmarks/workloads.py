"""The programs that are timed: small and float32 on a CPU, and large and bfloat16 on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from . import attention, awkward
from .language import Int4, Int8, Int8Activations, LanguageModel, Plain, Sizes, mixture


@dataclass(frozen=True)
class Job:
    function: Callable
    arguments: Sequence[torch.Tensor]
    trained: Sequence[torch.Tensor] = ()
    """If there are any, a step is the forward pass and the gradients of these."""
    stateful: bool = False
    """Each step changes the next one's result."""
    least_bytes: int = 0
    """What a step must move, where that is more than its arguments and results."""
    tolerance: float = 0
    """The relative error to allow, where a last bit changes more than usual."""


@dataclass(frozen=True)
class Maker:
    """Makes tensors and models for one device."""

    device: str

    def either(self, on_cpu, on_gpu):
        return on_cpu if self.device == "cpu" else on_gpu

    @property
    def dtype(self) -> torch.dtype:
        return self.either(torch.float32, torch.bfloat16)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, device=self.device)

    def matrix(self) -> torch.Tensor:
        return self.normal(*self.either((1024, 1024), (32768, 4096)))

    def vector(self) -> torch.Tensor:
        return self.normal(self.either(1024, 4096))

    def model(self, name: str, **settings) -> torch.nn.Module:
        """A published architecture with random weights, so that nothing is downloaded."""
        import transformers

        architecture = getattr(transformers, name)
        return architecture(architecture.config_class(**settings)).to(self.device, self.dtype).eval()


KERNELS: dict[str, Callable[[Maker], Job]] = {}
MODELS: dict[str, Callable[[Maker], Job]] = {}
DECODING: dict[str, Callable[[Maker], Job]] = {}
PREFILL: dict[str, Callable[[Maker], Job]] = {}
ATTENTION: dict[str, Callable[[Maker], Job]] = {}
TRAINING: dict[str, Callable[[Maker], Job]] = {}
CLIFFS: dict[str, Callable[[Maker], Job]] = {}
AWKWARD: dict[str, Callable[[Maker], Job]] = {
    program.__name__: lambda m, program=program: Job(*program(m.normal, m.either(1, 64)))
    for program in awkward.PROGRAMS
}
OTHERS: dict[str, Callable[[Maker], Job]] = {}


def among(group):
    return lambda build: group.setdefault(build.__name__, build)


def make(name: str, device: str) -> Job:
    torch.manual_seed(0)
    builders = KERNELS | MODELS | DECODING | PREFILL | ATTENTION | TRAINING | CLIFFS | AWKWARD | EXPERTS | OTHERS
    return builders[name](Maker(device))


def training(function: Callable, *arguments: torch.Tensor) -> Job:
    return Job(function, arguments, [x.requires_grad_() for x in arguments if x.is_floating_point()])


@among(KERNELS)
def bias_gelu(m):
    return Job(lambda x, bias: F.gelu(x + bias), [m.matrix(), m.vector()])


@among(KERNELS)
def swiglu(m):
    def gated(x):
        half = x.shape[-1] // 2
        return F.silu(x[:, :half]) * x[:, half:]

    return Job(gated, [m.matrix()])


@among(KERNELS)
def masked_softmax(m):
    batch, tokens = m.either((2, 197), (64, 577))
    arguments = m.normal(batch, 12, tokens, tokens), m.integers(10, batch, 1, 1, tokens) == 0
    return Job(lambda scores, hidden: (scores / 8).masked_fill(hidden, -1e4).softmax(-1), arguments)


@among(KERNELS)
def residual_layer_norm(m):
    arguments = m.matrix(), m.matrix(), m.vector(), m.vector()
    return Job(lambda x, skip, gain, bias: F.layer_norm(x + skip, gain.shape, gain, bias), arguments)


@among(KERNELS)
def rms_norm(m):
    def normalise(x, gain):
        wide = x.float()
        scale = (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (wide * scale).to(x.dtype) * gain

    return Job(normalise, [m.matrix(), m.vector()])


@among(KERNELS)
def rotary(m):
    def rotate(x, cos, sin):
        heads = x.transpose(1, 2)
        front, back = heads.chunk(2, -1)
        return heads * cos + torch.cat([-back, front], -1) * sin

    x = m.normal(*m.either((2, 512, 16, 64), (16, 2048, 32, 128)))
    return Job(rotate, [x, m.normal(*x.shape[1::2]), m.normal(*x.shape[1::2])])


@among(KERNELS)
def column_sum(m):
    return Job(lambda a, b: (a * b).sum(0), [m.matrix(), m.matrix()])


@among(KERNELS)
def global_var_mean(m):
    return Job(lambda x: torch.var_mean(x), [m.matrix()])


@among(KERNELS)
def transpose_add(m):
    side = m.either(1000, 12000)
    return Job(lambda a, b: a + b.mT, [m.normal(side, side), m.normal(side, side)])


@among(KERNELS)
def index_across_slice(m):
    picks = m.either(512, 32768)
    arguments = m.normal(64, 16, 64, 128), m.integers(64, picks), m.integers(64, picks)
    return Job(lambda x, i, j: 2 * x[i, :, j].tanh(), arguments)


@among(KERNELS)
def norm_relu_pool(m):
    images = m.normal(m.either(2, 256), 112, 112, 64).permute(0, 3, 1, 2)
    arguments = images, m.normal(64), m.normal(64).square() + 0.5
    return Job(lambda x, mean, variance: F.max_pool2d(F.batch_norm(x, mean, variance).relu(), 3, 2, 1), arguments)


@among(KERNELS)
def running_sum(m):
    return Job(lambda x: x.float().sigmoid().cumsum(1), [m.matrix()])


@among(KERNELS)
def pairwise_nearest(m):
    clouds = [m.normal(m.either(1024, 16384), 3).float() for _ in range(2)]
    return Job(lambda a, b: (a.unsqueeze(1) - b).square().sum(2).amin(1), clouds)


@among(KERNELS)
def large_activation(m):
    return Job(lambda x: 1 + x * x.sigmoid(), [m.normal(*m.either((4096, 4096), (65536, 8192)))])


@among(KERNELS)
def tiny_chain(m):
    def layers(x, weight):
        for _ in range(8):
            x = F.layer_norm(x + F.relu(x @ weight), [64])
        return x

    return Job(layers, [m.normal(4, 64), m.normal(64, 64) / 8])


@among(KERNELS)
def layer_norm_train(m):
    return training(lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias), m.matrix(), m.vector(), m.vector())


@among(KERNELS)
def cross_entropy_train(m):
    tokens = m.either(128, 8192)
    logits, labels = m.normal(tokens, 50257), m.integers(50257, tokens)
    return training(lambda logits, labels: F.cross_entropy(logits.float(), labels), logits, labels)


@among(KERNELS)
def embedding_train(m):
    ids, table = m.integers(8192, *m.either((128, 16), (2048, 32))), m.normal(8192, m.either(256, 1024))
    return training(lambda ids, table: F.embedding(ids, table).tanh(), ids.mT, table.float())


def inference(model: torch.nn.Module, x: torch.Tensor, **settings) -> Job:
    return Job(lambda x: model(x, **settings)[0], [x])


def llama(m: Maker, *shape: int) -> Job:
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = m.model("LlamaForCausalLM", num_hidden_layers=m.either(8, 12), **sizes, **heads)
    return inference(model, m.integers(49152, *shape), use_cache=False)


@among(MODELS)
def minilm_query(m):
    model = m.model("BertModel", hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    return inference(model, m.integers(30522, 1, 24))


@among(MODELS)
def bert_base(m):
    return inference(m.model("BertModel"), m.integers(30522, m.either(1, 64), 128))


@among(MODELS)
def llama_prefill(m):
    return llama(m, *m.either((1, 128), (8, 1024)))


@among(MODELS)
def llama_one_token(m):
    return llama(m, 1, 1)


@among(MODELS)
def resnet50(m):
    return inference(m.model("ResNetModel"), m.normal(m.either(1, 64), 3, 224, 224))


@among(MODELS)
def gpt2_train(m):
    model = m.model("GPT2LMHeadModel", n_layer=m.either(4, 6))
    model.loss_type = "ForCausalLM"
    ids = m.integers(50257, *m.either((1, 128), (16, 1024)))
    return Job(lambda ids: model(ids, labels=ids, use_cache=False).loss, [ids], list(model.parameters()))


SMALL = Sizes(width=960, hidden=2560, heads=15, key_heads=5, layers=8, vocabulary=16384)
LIKE_1B = Sizes(width=2048, hidden=8192, heads=32, key_heads=8, layers=8, vocabulary=128256)
LIKE_8B = Sizes(width=4096, hidden=14336, heads=32, key_heads=8, layers=6, vocabulary=32000)


def decoding(m: Maker, on_gpu: Sizes, kind=Plain, dtype=None, batch=1, length=1024, filled=0.75) -> Job:
    sizes = m.either(SMALL, on_gpu)
    with torch.device(m.device):
        model = LanguageModel(sizes, kind, dtype or m.dtype, (batch, length))
        arguments = m.integers(sizes.vocabulary, batch, 1), torch.tensor([int(length * filled)])
    return Job(model, arguments, least_bytes=model.bytes_read(filled), tolerance=5e-2 if dtype else 0)


def prefill(m: Maker, kind=Plain, dtype=None, tolerance=0.0) -> Job:
    sizes, length = m.either((SMALL, 128), (LIKE_1B, 2048))
    with torch.device(m.device):
        model, positions = LanguageModel(sizes, kind, dtype or m.dtype), torch.arange(length)
    return Job(lambda tokens: model(tokens, positions), [m.integers(sizes.vocabulary, 1, length)], tolerance=tolerance)


@among(DECODING)
def decode(m):
    return decoding(m, LIKE_1B)


@among(DECODING)
def decode_batch_8(m):
    return decoding(m, LIKE_1B, batch=8)


@among(DECODING)
def decode_long_cache(m):
    return decoding(m, LIKE_1B, length=m.either(8192, 65536), filled=0.25)


@among(DECODING)
def decode_bfloat16(m):
    return decoding(m, LIKE_8B, dtype=torch.bfloat16)


@among(DECODING)
def decode_int8(m):
    return decoding(m, LIKE_8B, Int8)


@among(DECODING)
def decode_int4(m):
    return decoding(m, LIKE_8B, Int4)


@among(DECODING)
def decode_int4_batch_8(m):
    return decoding(m, LIKE_8B, Int4, batch=8)


@among(PREFILL)
def prefill_bfloat16(m):
    return prefill(m, dtype=torch.bfloat16, tolerance=5e-2)


@among(PREFILL)
def prefill_int4(m):
    return prefill(m, Int4)


@among(PREFILL)
def prefill_int8_activations(m):
    return prefill(m, Int8Activations, tolerance=0.1)


def upsampling(m: Maker, mode: str, scale: int, batch: int, channels: int, side: int) -> Job:
    images = m.normal(batch * m.either(1, 16), channels, side, side).float()
    return training(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), images)


def heads(m: Maker, length: int, size: int = 64, groups: int = 0) -> list[torch.Tensor]:
    batch, count = m.either((1, 8), (2, 16))
    return [m.normal(batch, n, length, size) for n in (count, groups or count, groups or count)]


@among(ATTENTION)
def flex_alibi(m):
    length = m.either(1024, 4096)
    return Job(attention.alibi(m.device, length), heads(m, length, m.either(64, 128), groups=4))


@among(ATTENTION)
def flex_documents(m):
    length = m.either(2048, 4096)
    return Job(attention.packed_documents(m.device, length), heads(m, length))


@among(ATTENTION)
def flex_capped_window(m):
    """With gradients on a GPU."""
    length = m.either(1024, 4096)
    function, operands = attention.capped_window(m.device, length), heads(m, length, 128)
    return Job(function, operands) if m.device == "cpu" else training(function, *operands)


@among(ATTENTION)
def written_out_capped(m):
    return Job(attention.capped, heads(m, m.either(1024, 4096)))


@among(ATTENTION)
def written_out_bias_train(m):
    operands = heads(m, length := m.either(512, 2048))
    return training(attention.biased, *operands, m.normal(operands[0].shape[1], length, length))


@among(ATTENTION)
def causal_train(m):
    return training(attention.causal, *heads(m, m.either(1024, 4096)))


def picture_training(m: Maker, model: torch.nn.Module, batch: int, side: int, tolerance: float = 0) -> Job:
    """Deep batch norms magnify a last bit, and it can switch a ReLU."""
    for norm in model.train().modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(norm.bias, 2)  # about zero, bfloat16's gradients would be noise
    images = m.normal(batch, 3, side, side)
    return Job(lambda x: model(x).last_hidden_state, [images], list(model.parameters()), tolerance=tolerance)


@among(TRAINING)
def resnet18_train(m):
    model = m.model("ResNetModel", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    return picture_training(m, model, *m.either((8, 128, 2e-2), (128, 224, 0.25)))


@among(TRAINING)
def mobilenet_train(m):
    return picture_training(
        m, m.model("MobileNetV2Model", tf_padding=False), *m.either((8, 128, 5e-2), (128, 224, 0.25))
    )


@among(CLIFFS)
def nearest_train(m):
    return upsampling(m, "nearest", 2, batch=4, channels=64, side=64)


@among(CLIFFS)
def bilinear_train(m):
    return upsampling(m, "bilinear", 8, batch=2, channels=21, side=32)


@among(CLIFFS)
def bicubic_train(m):
    return upsampling(m, "bicubic", 2, batch=2, channels=8, side=64)


def padded_convolution(m: Maker, images: tuple[int, ...], filters: int, taps: int, groups: int = 1) -> Job:
    count, channels, *sides = images
    arguments = m.normal(count * m.either(1, 32), channels, *sides), m.normal(filters, channels // groups, taps, taps)
    return Job(lambda x, weight: F.conv2d(x, weight, padding=taps // 2, groups=groups), arguments)


@among(CLIFFS)
def one_channel_5x5(m):
    return padded_convolution(m, (64, 1, 28, 28), filters=8, taps=5)


@among(CLIFFS)
def depthwise_7x7(m):
    return padded_convolution(m, (8, 96, 56, 56), filters=96, taps=7, groups=96)


def spread_out(m: Maker, dtype=torch.float32) -> torch.Tensor:
    return m.normal(m.either(2**20, 2**25)).to(dtype) * 10


@among(CLIFFS)
def float_remainder(m):
    return Job(lambda angle: angle % 6.28, [spread_out(m)])


@among(CLIFFS)
def float64_gelu(m):
    return Job(lambda x: F.gelu(x), [spread_out(m, torch.float64)])


@among(CLIFFS)
def float32_lgamma(m):
    return Job(lambda x: torch.lgamma(0.1 + x.abs()), [spread_out(m)])


@among(CLIFFS)
def embedding_bags(m):
    ids = m.integers(50000, 40 * m.either(2048, 65536))
    starts = torch.arange(0, len(ids), 40, device=m.device)
    return Job(lambda ids, table: F.embedding_bag(ids, table, starts, mode="sum"), [ids, m.normal(50000, 64)])


@among(CLIFFS)
def label_margins(m):
    labels = m.integers(1000, 64, 1000)
    labels[:, 3:] = -1
    return Job(lambda scores: F.multilabel_margin_loss(scores, labels), [m.normal(64, 1000).float()])


@among(CLIFFS)
def grid_warp(m):
    images = m.normal(m.either(4, 64), 32, 96, 96).float()
    grid = images.new_empty(len(images), 96, 96, 2).uniform_(-1, 1)
    return Job(lambda x, grid: F.grid_sample(x, grid, align_corners=False), [images, grid])


def experts(m: Maker, tokens: int) -> Job:
    count, width, hidden = m.either((32, 1024, 384), (64, 2048, 1408))
    up, down = m.normal(count, 2 * hidden, width).bfloat16() / 32, m.normal(count, width, hidden).bfloat16() / 32
    arguments = m.normal(tokens, width).bfloat16(), torch.randn(tokens, count, device=m.device)
    return Job(lambda x, scores: mixture(x, scores, up, down), arguments, tolerance=2e-2)


EXPERTS = {f"experts_{tokens}": lambda m, tokens=tokens: experts(m, tokens) for tokens in (1, 8, 32, 256)}


@among(OTHERS)
def adamw_step(m):
    """Six transformer layers. They start at zero, so that the check sees the update alone."""
    width = m.either(256, 1024)
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width), *[(width,)] * 6]
    parameters = [torch.nn.Parameter(torch.zeros(shape, device=m.device)) for shape in layer * 6]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, foreach=True)

    def step():
        optimizer.step()
        return parameters

    return Job(step, [], stateful=True)


@among(OTHERS)
def rows_of_1001(m):
    rows, width = m.either((512, 256), (16384, 1024))
    arguments = m.normal(rows, width), m.normal(width, 1001) / 16, m.normal(1001, width) / 32
    return Job(lambda x, up, down: F.gelu(x @ up) @ down, arguments)


@among(OTHERS)
def rows_of_50257(m):
    rows, width = m.either((128, 256), (8192, 768))
    arguments = m.normal(rows, width), m.normal(50257, width) / 16, m.integers(50257, rows)
    return training(lambda x, table, labels: F.cross_entropy(F.linear(x, table).float(), labels), *arguments)
