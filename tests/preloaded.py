"""What each forked command would otherwise load and build for itself. Only the process that forks them imports this.

Nothing here may compute with PyTorch or start a thread, since neither survives a fork.
"""

import gc
import importlib
from typing import get_args

# pytest is each child's main module. The last three are loaded only once a run trains or reports.
_MODULES = """
    cxrfed.client.cli cxrfed.server.cli cxrfed.simulation.cli cxrfed.client.service cxrfed.server.service
    cxrfed.simulation.run pytest tests.deployed
    cxrfed.server.report.outcome tensorboard.summary.writer.record_writer torch._dynamo
"""


def _load():
    for name in _MODULES.split():
        importlib.import_module(name)

    from cxrfed.client.config.site_file import SiteFile
    from cxrfed.common.config.settings import Deployment
    from cxrfed.common.pages import plots, render
    from cxrfed.common.parsing.loading import parse_settings
    from cxrfed.common.protocol.messages import Reply, Request
    from cxrfed.common.records.metadata import ModelRecord
    from cxrfed.common.storage import type_adapter
    from cxrfed.common.task.catalogue import packaged_tasks
    from cxrfed.server.report.results import RunResults

    for kind in (*get_args(Request | Reply), SiteFile, ModelRecord, RunResults):
        type_adapter(kind)
    parse_settings(Deployment, [])
    packaged_tasks()
    plots.by_round({"": [{"round": 1, "train_loss": 1}]}, plots.LEARNING)
    pages = render._pages("cxrfed.server.report")
    for name in pages.list_templates(["html"]):
        pages.get_template(name)


gc.disable()
try:
    _load()
finally:
    # A collection in a child would write to every object, and so copy all the memory that it shares.
    gc.freeze()
    gc.enable()
