"""The model, the films and the loops that every baseline shares."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

CLASSES = ("normal", "pneumonia", "covid-19")


@dataclass(frozen=True)
class Job:
    sites: list[str]
    side: int
    batch_size: int
    rounds: int
    log: str

    @staticmethod
    def read(file: str) -> "Job":
        return Job(**json.loads(Path(file).read_text()))

    def note(self, **figures: object) -> None:
        with open(self.log, "a") as log:
            log.write(json.dumps(figures) + "\n")


class Net(nn.Sequential):
    def __init__(self, backbone: str = "efficientnet_b0.ra_in1k", pretrained: bool = False) -> None:
        features = timm.create_model(backbone, pretrained=pretrained, num_classes=0)
        super().__init__(
            features,
            *(nn.BatchNorm1d(features.num_features), nn.Dropout(0.7)),
            *(nn.Linear(features.num_features, 512), nn.BatchNorm1d(512), nn.SiLU(), nn.Dropout(0.5)),
            *(nn.Linear(512, 128), nn.BatchNorm1d(128), nn.SiLU()),
            nn.Linear(128, len(CLASSES)),
        )


class Films(Dataset):
    def __init__(self, site: str, split: str, side: int) -> None:
        with open(Path(site, "labels.csv"), newline="") as sheet:
            rows = [row for row in csv.DictReader(sheet) if row["split"] == split]
        self.films = [(Path(site, row["file"]), CLASSES.index(row["label"])) for row in rows]
        moves = [transforms.RandomAffine(15, scale=(1, 1.2)), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose(
            [
                transforms.Resize((side, side)),
                *(moves if split == "train" else []),
                transforms.ToTensor(),
                transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
            ]
        )

    def __len__(self) -> int:
        return len(self.films)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, label = self.films[index]
        return self.transform(Image.open(file).convert("RGB")), label


def training_films(site: str, side: int, batch_size: int, workers: int = 0) -> DataLoader:
    films = Films(site, "train", side)
    # BatchNorm cannot learn from a last batch of one film.
    uneven = len(films) % batch_size == 1
    return DataLoader(films, batch_size, True, drop_last=uneven, num_workers=workers, persistent_workers=workers > 0)


def train(model: nn.Module, loader: DataLoader) -> float:
    device, optimizer, total = next(model.parameters()).device, torch.optim.Adam(model.parameters(), 1e-4), 0.0
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def validate(model: nn.Module, site: str, job: Job) -> dict[str, float]:
    """The AUROC is of healthy against sick, and NaN at a site that lacks either."""
    model.eval()
    batches = [(model(inputs), labels) for inputs, labels in DataLoader(Films(site, "val", job.side), job.batch_size)]
    logits, labels = map(torch.cat, zip(*batches))
    healthy = logits.log_softmax(dim=1)[:, 0]
    gaps = healthy[labels == 0, None] - healthy[labels != 0]
    accuracy = (logits.argmax(dim=1) == labels).float().mean().item()
    return {"accuracy": accuracy, "auroc": (gaps.sign().mean().item() + 1) / 2, "num-examples": len(labels)}
