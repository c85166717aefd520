---
# This folder is the collection. `ansible-galaxy` looks one level down in a git repository, so it finds this file.
#
# plugins/modules/migd_switch.py and playbooks/rollout.yml are links. A collection needs the files there, whereas
# the role by itself needs its module in its own library/, and the playbook needs roles/ beside it.
namespace: migd
name: migd
version: 0.4.0
readme: README.md
authors:
  - The migd project
description: Installs migd, checks a MIG layout and switches to it
license:
  - Apache-2.0
tags:
  - linux
  - nvidia
  - gpu
  - mig
build_ignore:
  - .ansible*
  - "*/__pycache__"
