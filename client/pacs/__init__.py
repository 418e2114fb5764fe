"""Taking films from a PACS. Only `flwr-client pull` talks to it; the rest of the client reads what was pulled."""
