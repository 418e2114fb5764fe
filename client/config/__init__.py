"""What a hospital writes in site.yaml."""
