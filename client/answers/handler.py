"""The seam between a hospital and the way that it computes its replies: exactly, or with differential privacy."""

from typing import Protocol

from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Calibrate, Describe, Description, Evaluate, Reply, Summed
from cxrfed.common.protocol.vector import Layout


class Handler(Protocol):
    def describe(self, request: Describe) -> Description: ...

    def answer(self, request: Summed | Evaluate | Calibrate, model: Classifier, layout: Layout) -> Reply:
        """`model` holds the request's weights. Raises Refuse for a request of the other kind of run."""

    def localised(self, model: Classifier) -> Classifier:
        """The final model as this site keeps it."""
