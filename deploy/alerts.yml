# Alert rules for Prometheus. They expect every master in one scrape job named packhorse; see docs/guides/operations.md.
# A standby serves the leader's metrics, so each rule takes `instance` away, and a failover does not start it afresh.
groups:
  - name: packhorse
    rules:
      - alert: PackhorseNoLeader
        expr: max without (instance) (up{job="packhorse"}) == 0 or absent(up{job="packhorse"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No master answers, so nothing is placed, though tasks keep running. Run `packhorse doctor`, and check the database and the scrape's token.

      - alert: PackhorseMasterDown
        expr: up{job="packhorse"} == 0 and ignoring (instance) max without (instance) (up{job="packhorse"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The master {{ $labels.instance }} does not answer. Run `packhorse doctor --dir DIR` there, and start it.

      - alert: PackhorseLeaderKeepsChanging
        expr: max without (instance) (delta(packhorse_epoch[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Masters keep taking over from each other. Look for master.stepped_down in their logs, and check the database.

      - alert: PackhorseMassSilence
        expr: max without (instance) (packhorse_mass_silence) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Much of the cell is silent, so its tasks are replaced slowly or not at all. Mend the network, or `packhorse abandon` the machines that are truly down.

      - alert: PackhorseMachinesLost
        expr: max without (instance, state) (packhorse_machines{state="lost"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Lost machines: {{ $value }}. Find them with `packhorse machines`, and start their agents or `packhorse retire` them."

      - alert: PackhorseMachineFaulty
        expr: max without (instance) (packhorse_machine_fault) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.machine }} takes no tasks, as {{ $labels.reason }}. Run `packhorse doctor` there."

      - alert: PackhorseRulesFailing
        expr: max without (instance) (increase(packhorse_rule_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The master has hit a bug, and has gone on without the job or the work concerned. Look for `rule.failed` in its log.

      - alert: PackhorseProductionLacksRoom
        expr: max without (instance) (packhorse_capacity_alarm{band=~"production|monitoring"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Tasks of the {{ $labels.band }} band have waited over five minutes for room. See `packhorse history unmet`, and `packhorse what-if --buy` for what to add.

      - alert: PackhorseBatchLacksRoom
        expr: max without (instance) (packhorse_capacity_alarm{band="batch"}) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Batch tasks have been waiting for room for six hours. See `packhorse history unmet`, and `packhorse what-if --buy` for what to add.

      - alert: PackhorseComplianceUnderGoal
        # In fewer intervals than these, a single short one would miss a goal of 99.9%.
        expr: >-
          max without (instance) (packhorse_compliance_goal_ratio - packhorse_compliance_ratio) > 0
          and ignoring (resource) max without (instance) (packhorse_compliance_intervals) >= 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Production has gone short of {{ $labels.resource }} too often. `packhorse usage` says why, and what to do."

      - alert: PackhorseSlowCommits
        expr: max without (instance) (histogram_quantile(0.9, rate(packhorse_commit_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One commit in ten takes over 250 ms, and every reply waits for one. Check the database's disk, and its distance from the leader.

      - alert: PackhorseWebhookBehind
        # For one that is delivering, the count falls now and then.
        expr: >-
          max without (instance) (packhorse_webhook_behind) > 0
          and max without (instance) (resets(packhorse_webhook_behind[10m])) == 0
          or max without (instance) (packhorse_webhook_behind) > 100000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook {{ $labels.webhook }} is not catching up, and history is kept until it does. See why with `packhorse webhook list`; mend the receiver, or remove it.

      - alert: PackhorseHistoryTrouble
        expr: max without (instance) (packhorse_history_trouble) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Checkpoints or exports fail, so the database grows. Look for history.failed in the leader's log, and check the disk of --export-to.

      - alert: PackhorseCertificateExpiring
        # A certificate of the usual 90 days is renewed with 45 left. Lower this for a short --certificate-life.
        expr: min without (instance) (packhorse_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leader's certificate expires within 14 days and has not been renewed. Run `packhorse doctor --dir DIR` there, and check its disk.
