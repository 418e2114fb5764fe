"""The baseline on stock Flower."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from quickstart import task

client = ClientApp()
server = ServerApp()


def _received(message: Message, context: Context) -> tuple[task.Net, str, task.Job]:
    model, job = task.Net(), task.Job.read(str(context.run_config["job"]))
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, job.sites[int(context.node_config["partition-id"])], job


@client.train()
def train(message: Message, context: Context) -> Message:
    model, site, job = _received(message, context)
    loader = task.training_films(site, job.side, job.batch_size)
    metrics = MetricRecord({"loss": task.train(model, loader), "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    confusion = task.validate(*_received(message, context))
    metrics = MetricRecord({"confusion": confusion.flatten().tolist(), "num-examples": int(confusion.sum())})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    job, trained = task.Job.read(str(context.run_config["job"])), []
    count = len(job.sites)

    def count_trained(replies: list[RecordDict], weight: str) -> MetricRecord:
        trained.append(len(replies))
        return MetricRecord()

    def note_round(replies: list[RecordDict], weight: str) -> MetricRecord:
        confusion = sum(torch.tensor(reply["metrics"]["confusion"]) for reply in replies).view(len(task.CLASSES), -1)
        score = (confusion.diag() / confusion.sum(dim=1)).nanmean().item()
        job.note(sites=min(trained.pop(), len(replies)), val_balanced_accuracy=score)
        return MetricRecord({"balanced_accuracy": score})

    strategy = FedAvg(
        min_train_nodes=count,
        min_evaluate_nodes=count,
        min_available_nodes=count,
        train_metrics_aggr_fn=count_trained,
        evaluate_metrics_aggr_fn=note_round,
    )
    result = strategy.start(grid, ArrayRecord(task.Net(pretrained=True).state_dict()), job.rounds)
    torch.save(result.arrays.to_torch_state_dict(), f"{job.log}.pt")
