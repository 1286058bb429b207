"""A small transformer in PyTorch, trained with its own loss and then with gcnn's. Two lines differ.

python examples/pytorch_loss.py text.txt
"""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcnn.torch import linear_cross_entropy  # The first of the two lines.

WIDTH, LENGTH, BATCH = 128, 64, 32


class Transformer(nn.Module):
    def __init__(self, words: int, *, uses_gcnn: bool) -> None:
        super().__init__()
        self.uses_gcnn = uses_gcnn
        self.words, self.positions = nn.Embedding(words, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, words)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        x = self.layers(self.words(inputs) + self.positions.weight, mask, is_causal=True)
        if self.uses_gcnn:
            return linear_cross_entropy(x, self.head.weight, targets, self.head.bias)  # The second.
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def train(ids: Tensor, steps: int, *, uses_gcnn: bool) -> None:
    torch.manual_seed(1)
    model = Transformer(int(ids.max()) + 1, uses_gcnn=uses_gcnn)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, started = [], time.process_time()
    for _ in range(steps):
        windows = ids[torch.randint(len(ids) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        loss = model(windows[:, :-1], windows[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    curve = " ".join(f"{loss:.3f}" for loss in losses[:: max(steps // 6, 1)])
    print(f"{'gcnn' if uses_gcnn else 'PyTorch':8} {time.process_time() - started:6.1f} s of processor time: {curve}")


if __name__ == "__main__":
    vocabulary: dict[str, int] = {}
    text = Path(sys.argv[1]).read_text(encoding="utf-8")
    ids = torch.tensor([vocabulary.setdefault(word, len(vocabulary)) for word in text.split()])
    for uses_gcnn in (False, True):
        train(ids, int(sys.argv[2]) if len(sys.argv) > 2 else 60, uses_gcnn=uses_gcnn)
