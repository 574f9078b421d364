"""The operator's side: client, packing, publishing, watching."""
