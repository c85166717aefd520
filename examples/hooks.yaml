# Hooks. Copy this to /etc/migd/hooks.yaml, and let nobody but root write to that file.
version: v1
hooks:
  apply-exit:
  - command: /bin/sh
    args: [-c, 'echo "$MIGD_RUN_LABEL: changed=$MIGD_RUN_CHANGED succeeded=$MIGD_RUN_SUCCEEDED" >>"$LOG"']
    envs: {LOG: /var/log/migd-runs.log}
