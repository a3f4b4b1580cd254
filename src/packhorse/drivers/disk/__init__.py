"""Manages what attempts keep on disk: work directories, volumes, artifacts, secret files and logs."""
