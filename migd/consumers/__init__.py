"""Whatever uses the GPUs and has to be kept in step with a change, each behind one protocol."""
