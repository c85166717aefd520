---
# The label to switch to. Required.
migd_label: ""
# A file of layouts on the controller, to become /etc/migd/config.yaml or the file that MIGD_CONFIG_FILE names.
# Empty leaves that file alone.
migd_layouts: ""
# A template of settings on the controller, to become /etc/migd.conf.d/50-fleet.conf. Empty leaves that file alone.
migd_conf: ""
# A .deb or .rpm on the controller. Empty installs `migd` from the node's repositories.
migd_package: ""
# Whether that .rpm is signed with a key that the nodes know. `make rpm` signs nothing.
migd_package_signed: false
# Seconds to wait for busy GPUs.
migd_wait: 3600
# Whether to change each GPU as it becomes free. GPUs that are still busy after migd_wait are left to the daemon.
migd_rolling: false
# How long the services must stay up on the new layout, such as 5m. If they do not, the node goes back and fails.
# Empty makes no trial.
migd_trial: ""
