"""What attempts keep on disk: work directories, volumes, artifacts, secrets' files and logs."""
