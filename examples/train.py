"""An ordinary training script, with two ordinary bugs. Try `python -m trainkit.check examples/train.py`."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(1200, 8)
labels = points[:, :3].argmax(1)
train_loader = DataLoader(TensorDataset(points[:1000], labels[:1000]), batch_size=32, shuffle=True)
val_loader = DataLoader(TensorDataset(points[1000:], labels[1000:]), batch_size=100)

model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 3), nn.Softmax(dim=1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

for epoch in range(20):
    model.train()
    for x, y in train_loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        correct = sum((model(x).argmax(1) == y).sum().item() for x, y in val_loader)
    print(f"epoch {epoch + 1}: accuracy {correct / 200:.2f}")
    torch.save(model.state_dict(), "model.pt")
