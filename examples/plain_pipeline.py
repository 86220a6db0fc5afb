"""A plain Ray script in three parts: Ray Data embeds the digits, a trainer learns from them, and tasks score it.

raygpu run --device-ids 2,3 examples/plain_pipeline.py
"""

import tempfile

import ray
import ray.train
import ray.train.torch
import torch
from sklearn.datasets import load_digits

WIDTH = 256


class Embed:
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.projection = torch.randn(64, WIDTH, generator=generator).cuda() / 8

    def __call__(self, batch):
        images = torch.tensor(batch["image"], dtype=torch.float32, device="cuda") / 16
        return {"features": (images @ self.projection).relu().cpu().numpy(), "label": batch["label"]}


def train():
    model = ray.train.torch.prepare_model(torch.nn.Linear(WIDTH, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    batches = list(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=64))
    for batch in batches * 10:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["features"]), batch["label"]).backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        torch.save({name: each.cpu() for name, each in model.state_dict().items()}, f"{folder}/model.pt")
        ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(folder))


@ray.remote(num_gpus=1)
def score(weights, images, labels):
    model = torch.nn.Linear(WIDTH, 10)
    model.load_state_dict(weights)
    features = torch.tensor(Embed()({"image": images, "label": labels})["features"], device="cuda")
    return int((model.cuda()(features).argmax(1).cpu().numpy() == labels).sum())


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    rows = [{"image": images[n], "label": labels[n]} for n in range(len(labels)) if n % 5]
    embedded = ray.data.from_items(rows, override_num_blocks=4).map_batches(
        Embed, num_gpus=1, batch_size=128, compute=ray.data.ActorPoolStrategy(size=1)
    )
    scaling = ray.train.ScalingConfig(use_gpu=True)
    result = ray.train.torch.TorchTrainer(train, scaling_config=scaling, datasets={"train": embedded}).fit()
    with result.checkpoint.as_directory() as folder:
        weights = torch.load(f"{folder}/model.pt")
    right = ray.get([score.remote(weights, images[start::20], labels[start::20]) for start in range(0, 20, 5)])
    print(f"Accuracy: {sum(right) / len(labels[::5]):.1%}")
