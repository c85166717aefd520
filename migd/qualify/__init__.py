"""`make test-hardware`: tries what migd assumes of the driver on one spare GPU, and reports how it went."""
