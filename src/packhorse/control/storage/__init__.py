"""What machines keep on disk: volumes, and the digests that image tags are pinned to."""
