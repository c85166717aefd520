"""migd keeps a node's NVIDIA GPUs partitioned (MIG) as /etc/migd.conf says."""

__version__ = "0.4.0"
