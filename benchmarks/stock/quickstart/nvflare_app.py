"""The baseline on NVFlare's simulator: `job FILE` starts it, and it runs `site FILE` for each site."""

import sys
from pathlib import Path

import torch

from quickstart import task


def run_job(file: str) -> None:
    from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
    from nvflare.recipe import SimEnv

    job = task.Job.read(file)
    torch.save(task.Net(pretrained=True).state_dict(), start := f"{job.log}.pt")
    recipe = FedAvgRecipe(
        model={"class_path": "quickstart.task.Net", "args": {}},
        initial_ckpt=start,
        min_clients=len(job.sites),
        num_rounds=job.rounds,
        train_script=__file__,
        train_args=f"site {file}",
    )
    recipe.execute(SimEnv(num_clients=len(job.sites), workspace_root=str(Path(file).parent / "workspace")))


def run_site(file: str) -> None:
    import nvflare.client as flare

    flare.init()
    job, model = task.Job.read(file), task.Net()
    site = job.sites[int(flare.get_site_name().removeprefix("site-")) - 1]
    loader = task.training_films(site, job.side, job.batch_size)
    while flare.is_running():
        model.load_state_dict(flare.receive().params)
        accuracy = task.validate(model, site, job)["accuracy"]
        task.train(model, loader)
        job.note(sites=1)
        steps = {"NUM_STEPS_CURRENT_ROUND": len(loader)}
        flare.send(flare.FLModel(params=model.state_dict(), metrics={"accuracy": accuracy}, meta=steps))


if __name__ == "__main__":
    {"job": run_job, "site": run_site}[sys.argv[1]](sys.argv[2])
