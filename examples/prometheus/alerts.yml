groups:
  - name: migd
    rules:
      - alert: MigLayoutNotInPlace
        expr: migd_layout_in_place == 0 and migd_waiting == 0 and migd_reboot_needed == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The GPUs of {{ $labels.instance }} are not as selected; `migd status` says why."
      - alert: MigNodeNotWell
        expr: migd_condition{kind!="layout"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the fault {{ $labels.kind }}; see `migd status`."
      - alert: MigChangeWaitsLong
        expr: migd_waiting == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "A busy GPU has held up a change on {{ $labels.instance }} for six hours."
      - alert: MigRebootNeeded
        expr: migd_reboot_needed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs a reboot before its MIG layout can be applied."
      - alert: MigRunsKeepFailing
        expr: increase(migd_failures_total[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "migd keeps failing on {{ $labels.instance }}; see `journalctl -u migd`."
      - alert: MigNoUsableGpu
        expr: migd_gpus_usable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no GPU that a program can use; see `migd status`."
      - alert: MigGpuWithoutSlices
        expr: migd_gpus_without_slices > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A GPU of {{ $labels.instance }} has MIG on and no slices, so CUDA finds no device there."
      - alert: MigGpuLost
        expr: migd_gpus_lost > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost a GPU; see `migd doctor`."
      - alert: MigGpusUnreadable
        expr: migd_failed_looks > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The driver on {{ $labels.instance }} does not answer migd; see `systemctl status migd`."
      - alert: MigDaemonDead
        expr: changes(migd_heartbeat_timestamp_seconds[4m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "migd has stopped on {{ $labels.instance }}, or cannot write its metrics, so they are stale."
      - alert: MigMetricsGone
        expr: last_over_time(migd_heartbeat_timestamp_seconds[7d]) unless migd_heartbeat_timestamp_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer has migd's metrics, as when its disk is full."
