"""Train a reader of handwritten digits, and write it beside this file with its samples.

Needs torch, scikit-learn and onnx. Takes under a minute on one core.
"""

import json
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent
CALIBRATION_SIZE, EVALUATION_SIZE = 64, 200
STEPS, BATCH_SIZE = 800, 64


class Reader(torch.nn.Module):
    """Reads an 8x8 image as a sequence of eight rows."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Linear(8, 192)
        self.lstm = torch.nn.LSTM(192, 128, batch_first=True)
        self.head = torch.nn.Linear(128, 10)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.embed(rows))
        return self.head(states[:, -1])


def train(images: torch.Tensor, labels: torch.Tensor) -> Reader:
    model = Reader()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(images), [BATCH_SIZE])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def write_samples(name: str, images: torch.Tensor) -> None:
    (FOLDER / name).mkdir(exist_ok=True)
    for index, image in enumerate(images.numpy()):
        np.savez_compressed(FOLDER / name / f"{index:04d}.npz", rows=image[None])


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.images))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[order]
    labels = torch.tensor(digits.target)[order]
    held_out, seen = slice(EVALUATION_SIZE), slice(EVALUATION_SIZE, None)

    model = train(images[seen], labels[seen])
    correct = int((model(images[held_out]).argmax(1) == labels[held_out]).sum())
    print(f"{correct} of {EVALUATION_SIZE} held-out digits are read correctly")

    torch.onnx.export(
        model,
        (images[:1],),
        FOLDER / "model.onnx",
        input_names=["rows"],
        output_names=["logits"],
        dynamic_axes={"rows": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,
        dynamo=False,
    )
    write_samples("calib", images[seen][:CALIBRATION_SIZE])
    write_samples("eval", images[held_out])
    (FOLDER / "labels.json").write_text(json.dumps({"eval": labels[held_out].tolist()}) + "\n")


if __name__ == "__main__":
    main()
