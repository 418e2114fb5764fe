"""A run's frozen weights, which its folder holds once while it is unfinished, and its checkpoints never."""

from dataclasses import replace

from cxrfed.common.errors import InputError
from cxrfed.common.models.frozen import FrozenStore
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.vector import load_vector
from cxrfed.server.jobs.run_folder import RunFolder


def keep_frozen(folder: RunFolder, model: Classifier, digests: tuple[str, ...]) -> None:
    store = FrozenStore(folder.frozen)
    for digest, stage in dict(zip(digests, model.stages)).items():
        if store.get(digest) is None:
            store.put(stage.frozen_vector())
    folder.save_record(replace(folder.record(), frozen=digests))


def resumed_model(folder: RunFolder) -> Classifier:
    """With its frozen weights. The checkpoint has the others."""
    model, digests = Classifier(folder.settings.spec), folder.record().frozen
    try:
        if not digests:  # nothing is frozen, or an earlier release wrote all into the checkpoint
            load_vector(model, folder.load_checkpoint().arrays["current"])
        for stage, digest in zip(model.freeze(folder.settings.trainable).stages, digests):
            if (vector := FrozenStore(folder.frozen).get(digest)) is None:
                raise InputError(f"{folder.frozen}: is missing or damaged. Restore it, or choose another `out`.")
            stage.load_frozen(vector, digest)
    except ValueError as error:
        raise InputError(
            f"{folder.path}: its weights do not fit {model.spec.backbone} as this machine now builds it. Go back to "
            "the packages that the run began with, or choose another `out`."
        ) from error
    return model
