"""The baseline's training loop alone: no federation and no validation."""

import sys

from quickstart import task

if __name__ == "__main__":
    job, model = task.Job.read(sys.argv[1]), task.Net(pretrained=True)
    for _ in range(job.rounds):
        for site in job.sites:
            task.train(model, task.training_films(site, job.side, job.batch_size))
        job.note(sites=len(job.sites))
