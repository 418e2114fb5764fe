"""The baseline on stock Flower."""

from pathlib import Path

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
    site = int(context.node_config["partition-id"])
    metrics = MetricRecord({"site": site, **task.validate(*_received(message, context))})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    job, trained = task.Job.read(str(context.run_config["job"])), []
    count = len(job.sites)

    def count_trained(replies: list[RecordDict], weight: str) -> MetricRecord:
        trained.append(len(replies))
        return MetricRecord()

    def note_round(replies: list[RecordDict], weight: str) -> MetricRecord:
        aurocs = {Path(job.sites[reply["metrics"]["site"]]).name: reply["metrics"]["auroc"] for reply in replies}
        job.note(sites=min(trained.pop(), len(replies)), aurocs=aurocs)
        return MetricRecord(aurocs)

    strategy = FedAvg(
        min_train_nodes=count,
        min_evaluate_nodes=count,
        min_available_nodes=count,
        train_metrics_aggr_fn=count_trained,
        evaluate_metrics_aggr_fn=note_round,
    )
    result = strategy.start(grid, ArrayRecord(task.Net(pretrained=True).state_dict()), job.rounds)
    torch.save(result.arrays.to_torch_state_dict(), f"{job.log}.pt")
