"""A plain Ray Train script. By itself it trains on the CPU, because `use_gpu` defaults to false.

raygpu run --device-ids 2,3 examples/plain_train.py
"""

import tempfile

import ray.train
import ray.train.torch
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


def train():
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    held_out = torch.arange(len(labels)) % 5 == 0
    loader = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), batch_size=64, shuffle=True)
    loader = ray.train.torch.prepare_data_loader(loader)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(8):
        for batch, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), targets).backward()
            optimizer.step()

    guesses = model(images[held_out].to(ray.train.torch.get_device())).argmax(1).cpu()
    accuracy = (guesses == labels[held_out]).float().mean().item()
    with tempfile.TemporaryDirectory() as folder:
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(model.state_dict(), f"{folder}/model.pt")
        ray.train.report({"accuracy": accuracy}, checkpoint=ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    result = ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
    print(f"Accuracy: {result.metrics['accuracy']:.1%}")
