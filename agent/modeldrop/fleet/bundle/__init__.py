"""Bundles: signed documents and blobs in one file, to keep, to carry and to sign offline."""
