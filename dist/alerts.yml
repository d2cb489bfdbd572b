# Prometheus alerts for hosts that set `metrics_listen`. Name this file in `rule_files`.
groups:
  - name: buildgovernor
    rules:
      - alert: BuildgovernorDown
        expr: up == 0 and on (job, instance) present_over_time(buildgovernor_accepting[7d])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer."
          description: "Run `buildgovernor doctor` there."

      - alert: BuildgovernorNotEnforcing
        # Observing is one of the warnings, and is the operator's own choice.
        expr: buildgovernor_unenforced > buildgovernor_observe_only
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not enforce all of its limits."
          description: "`buildgovernor doctor` says which, and what to do."

      - alert: BuildgovernorKillsBuilds
        expr: increase(buildgovernor_kills_total{cause=~"memory|disk|fault"}[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A build on {{ $labels.instance }} was killed in the last hour ({{ $labels.cause }})."
          description: "The agent's log names the build, and gives the remedy."

      - alert: BuildgovernorRestartsOften
        expr: increase(buildgovernor_restarts_total[1h]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has restarted more than ten builds in an hour."
          description: "`buildgovernor history --since 1h` names the packages, and suggests rules."

      - alert: BuildgovernorMostBuildsFail
        expr: >-
          sum without (source, outcome) (increase(buildgovernor_builds_total{outcome="failed"}[1h])) > 10
          > sum without (source, outcome) (increase(buildgovernor_builds_total{outcome="succeeded"}[1h]))
        labels: { severity: warning }
        annotations:
          summary: "More builds fail than succeed on {{ $labels.instance }}."
          description: "The host itself may be broken. `buildgovernor history --since 1h` lists them."

      - alert: BuildgovernorLongWait
        expr: buildgovernor_longest_wait_seconds > 2 * 3600 unless buildgovernor_drained == 1
        labels: { severity: warning }
        annotations:
          summary: "A build on {{ $labels.instance }} has been in line for {{ $value | humanizeDuration }}."
          description: "`buildgovernor status` says what it waits for."

      - alert: BuildgovernorGrantedMemoryIsIdle
        expr: >-
          buildgovernor_used_bytes{resource="mem"} < buildgovernor_granted_bytes / 4
          and buildgovernor_granted_bytes > buildgovernor_capacity_bytes / 2
          and on (job, instance) buildgovernor_requests{state="waiting"} > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "Builds wait on {{ $labels.instance }}, while most of the memory that is granted is unused."
          description: "`buildgovernor top` shows who holds it. Lower that `mem`, or leave it to history."

      - alert: BuildgovernorLeftDrained
        expr: buildgovernor_drained == 1 or buildgovernor_paused == 1
        for: 4h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has started no build for four hours, because it is drained or paused."
          description: "If that is forgotten, run `buildgovernor undrain` or `resume`."

      - alert: BuildgovernorShortOfDisk
        expr: buildgovernor_free_disk_bytes < buildgovernor_minimum_free_disk_bytes
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns dispatchers away, because its store is nearly full."
          description: "Collect garbage there, or lower `minimum_free_disk`."

      - alert: BuildgovernorDeviceMissing
        expr: buildgovernor_unit_state{state="missing"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.resource }}/{{ $labels.unit }} is missing on {{ $labels.instance }}."
          description: "`buildgovernor doctor` names the device node."
