---
- name: Require a label
  ansible.builtin.assert:
    that: migd_label | string | length > 0
    fail_msg: Set migd_label.
    quiet: true

- name: Install the package
  ansible.builtin.import_tasks: install.yml

- name: Look for the command
  ansible.builtin.stat:
    path: /usr/bin/migd
  register: migd_command

- name: Say why there is no plan
  ansible.builtin.debug:
    msg: migd is not installed yet, so check mode cannot show a plan.
  when: not migd_command.stat.exists

- name: Check the settings and put them in place
  ansible.builtin.template:
    src: "{{ migd_conf }}"
    dest: /etc/migd.conf.d/50-fleet.conf
    owner: root
    group: root
    mode: "0644"
    validate: /usr/bin/migd check %s
  when:
    - migd_conf | length > 0
    - migd_command.stat.exists

- name: Run the daemon
  ansible.builtin.systemd:
    name: migd
    enabled: true
    state: started
  when: migd_command.stat.exists

- name: Check the layouts, put them in place, switch and wait
  migd_switch:
    label: "{{ migd_label }}"
    layouts_base64: "{{ lookup('ansible.builtin.file', migd_layouts, rstrip=false) | b64encode if migd_layouts else omit }}"
    wait: "{{ migd_wait }}"
    rolling: "{{ migd_rolling }}"
    trial: "{{ migd_trial | string }}"
  register: migd_result
  when: migd_command.stat.exists

- name: Report a roll in progress
  ansible.builtin.debug:
    msg: "A roll to {{ migd_label }} is in progress. The daemon changes each busy GPU once it is free. {{ migd_result.msg }}"
  when: migd_result.rolling | default(false)
