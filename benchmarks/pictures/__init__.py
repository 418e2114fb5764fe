"""Training and measuring the two small networks that ship in client/images."""
