# Written by `migd set` and `migd undo`, which rewrite this file and drop its oldest labels.
# To keep or edit a label, copy it to a file of your own under another name.
version: v1
mig-configs:
  lab-set1:
  - devices: [0]
    mig-enabled: true
    mig-devices:
      7g.40gb: 1
  - devices: [1]
    mig-enabled: true
    mig-devices: {}
    pool: true
  - devices: [2]
    mig-enabled: true
    mig-devices:
      1g.5gb: 7
