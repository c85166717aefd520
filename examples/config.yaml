# Example layouts. Copy what you need to /etc/migd/config.yaml, and run `migd switch LABEL`.
# A profile with no size, such as 3g, fits every model that has one.
version: v1
mig-configs:
  # Four whole GPUs for training, and 28 isolated slices for a class.
  teaching:
  - devices: 0-3
    mig-enabled: false
  - devices: 4-7
    mig-enabled: true
    mig-devices: {1g: 7}

  # One large slice and three small ones on every GPU.
  train-and-serve:
  - devices: all
    mig-enabled: true
    mig-devices: {4g: 1, 1g: 3}

  # Three processes that share one instance's memory, beside a slice with the media engines.
  shared-memory:
  - devices: all
    mig-enabled: true
    mig-devices: {1c.3g: 3, 2g: 1, 1g+me: 1}

  # The filters give A100 40 GB cards one set of slices, and H100 SXM cards another.
  by-model:
  - device-filter: ["0x20B010DE", "0x20F110DE"]
    devices: all
    mig-enabled: true
    mig-devices: {2g.10gb: 3, 1g.5gb: 1}
  - device-filter: "0x233010DE"
    devices: all
    mig-enabled: true
    mig-devices: {3g.40gb: 2}
