"""The `flwr-client` command."""

from cxrfed.client.commands import films, in_use, listen, model, oversight, pull, reports, taking_part
from cxrfed.common.terminal import Command

app = Command("Take part in a federation as a hospital, and use its model. Films never leave this machine.")
for topic in (pull, reports, films, taking_part, oversight, model, in_use, listen):
    app.add_typer(topic.app)
