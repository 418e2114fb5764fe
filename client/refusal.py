"""Declining a request."""

from cxrfed.common.protocol.messages import Code


class Refuse(Exception):
    """The code goes to the coordinator; the detail stays here."""

    def __init__(self, code: Code, detail: str = "") -> None:
        super().__init__(detail)
        self.code = code
