"""Export models, and time them against ONNX Runtime and OpenVINO in processes that cannot import torch."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BEGAN = time.perf_counter()
CONTENDERS = "ONNX Runtime", "OpenVINO", "stridewise"
PROCESSES, CALLS = 5, 21


def models():
    """Each with its arguments for export, their dynamic sizes, and the arguments to time."""
    import torch

    from .workloads import Maker

    m = Maker("cpu")
    batch, length = torch.export.Dim("batch", max=256), torch.export.Dim("length", max=512)
    minilm = m.model("BertModel", hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    yield "minilm", minilm, {0: batch, 1: length}, [m.integers(30522, *size) for size in ((2, 16), (1, 11), (7, 45))]
    pictures = [m.normal(count, 3, 224, 224) for count in (2, 1, 5)]
    resnet = m.model("ResNetModel", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    yield "resnet18", resnet, {0: batch}, pictures
    # With the usual random weights, its activations would shrink until they are denormal.
    mobilenet = m.model("MobileNetV2Model", initializer_range=0.1)
    yield "mobilenet", mobilenet, {0: batch}, pictures


def write(folder: Path) -> None:
    import numpy as np
    import torch

    import stridewise

    class FirstResult(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x)[0]

    for name, model, dynamic, (example, *timed) in models():
        module, place = FirstResult(model).eval().requires_grad_(False), folder / name
        place.mkdir(parents=True)
        program = torch.export.export(module, (example,), dynamic_shapes=(dynamic,))
        stridewise.export(program, place / "stridewise")
        torch.onnx.export(program, f=place / "model.onnx", external_data=False, verbose=False)
        np.savez(place / "calls.npz", *(tensor.numpy() for x in timed for tensor in (x, module(x))))


def serve(path: Path) -> dict[str, float]:
    """Seconds from the process's first line to its first result, and for a call of each size."""
    sys.modules.update(torch=None, numba=None)
    import numpy as np

    if path.name == "stridewise":
        import stridewise_deploy

        run = stridewise_deploy.load(path)
    elif path.name == "OpenVINO":
        import openvino

        exact = {"INFERENCE_PRECISION_HINT": "f32"}
        model = openvino.Core().compile_model(path.with_name("model.onnx"), "CPU", exact)

        def run(x):
            return model(x)[0]
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(path.with_name("model.onnx"))

        def run(x):
            return session.run(None, {"x": x})[0]

    arrays, times = list(np.load(path.with_name("calls.npz")).values()), {}
    for x, expected in zip(arrays[::2], arrays[1::2]):
        assert np.linalg.norm(run(x) - expected) < 1e-4 * np.linalg.norm(expected)
        times.setdefault("start", time.perf_counter() - BEGAN)
        stamps = [(run(x), time.perf_counter())[1] for _ in range(CALLS)]
        times[" × ".join(map(str, x.shape))] = statistics.median(np.diff(stamps))
    return times


def table(folder: Path) -> None:
    print(f"| Time, ms | {' | '.join(CONTENDERS)} | The faster peer ÷ stridewise |\n| --- | --: | --: | --: | --: |")
    for place in sorted(folder.iterdir()):
        commands = [[sys.executable, "-m", __spec__.name, "--serve", place / name] for name in CONTENDERS]
        turns = [[json.loads(subprocess.check_output(command)) for command in commands] for _ in range(PROCESSES)]
        for row in turns[0][0]:
            medians = [1e3 * statistics.median(times[row] for times in own) for own in zip(*turns)]
            cells = " | ".join(f"{median:.1f}" for median in medians)
            print(f"| {place.name}, {row} | {cells} | {min(medians[:-1]) / medians[-1]:.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exported", description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the files here, and use them again if they exist")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return print(json.dumps(serve(arguments.serve)))
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary, "models")
        if not folder.exists():
            write(folder)
        table(folder)


if __name__ == "__main__":
    main()
