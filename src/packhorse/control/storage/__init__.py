"""Tracks what machines keep on disk: volumes, and the digests to which image tags are pinned."""
