# `promtool test rules tools/alerts.test.yml`. In each case only the instance `bad` may fire.
rule_files: [alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'up{instance="bad", job="embarcadero"}', values: 1 1 0x60}
      - {series: 'up{instance="good", job="embarcadero"}', values: 1 1 0 1x60}
    alert_rule_test:
      - alertname: EmbarcaderoDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, job: embarcadero, severity: critical}
            exp_annotations: {summary: "The server does not answer"}

  - interval: 30s
    input_series:
      - {series: 'sequencer_order5_clients_invalidated_total{instance="bad"}', values: 0+330x60}
      - {series: 'sequencer_order5_clients_invalidated_total{instance="good"}', values: 0+270x60}
    alert_rule_test:
      - alertname: Order5HighInvalidationRate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "Over ten Order 5 sessions a second are invalidated"}

  - interval: 30s
    input_series:
      - {series: 'sequencer_order5_retry_requests_total{instance="bad"}', values: 0+100x60}
      - {series: 'sequencer_order5_retries_succeeded_total{instance="bad"}', values: 0+80x60}
      - {series: 'sequencer_order5_retry_requests_total{instance="good"}', values: 0+100x60}
      - {series: 'sequencer_order5_retries_succeeded_total{instance="good"}', values: 0+95x60}
      - {series: 'sequencer_order5_retry_requests_total{instance="idle"}', values: 0x60}
      - {series: 'sequencer_order5_retries_succeeded_total{instance="idle"}', values: 0x60}
    alert_rule_test:
      - alertname: Order5RetryFailureRate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "Fewer than nine in ten retry requests bring their batch"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_backlog_headers{instance="bad"}', values: 5x60}
      - {series: 'embarcadero_committed_seq{instance="bad"}', values: 7x60}
      - {series: 'embarcadero_backlog_headers{instance="good"}', values: 5x60}
      - {series: 'embarcadero_committed_seq{instance="good"}', values: 7+1x60}
      - {series: 'embarcadero_backlog_headers{instance="idle"}', values: 0x60}
      - {series: 'embarcadero_committed_seq{instance="idle"}', values: 7x60}
    alert_rule_test:
      - alertname: CommitStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "Batches wait in their lanes, and committed_seq stands still"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_unsynced_entries{instance="bad"}', values: 5x60}
      - {series: 'embarcadero_durable_seq{instance="bad"}', values: 7x60}
      - {series: 'embarcadero_unsynced_entries{instance="good"}', values: 5x60}
      - {series: 'embarcadero_durable_seq{instance="good"}', values: 7+1x60}
      - {series: 'embarcadero_unsynced_entries{instance="idle"}', values: 0x60}
      - {series: 'embarcadero_durable_seq{instance="idle"}', values: 7x60}
    alert_rule_test:
      - alertname: DurableStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "Entries wait for the disk, and durable_seq stands still"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_disk_full{instance="bad"}', values: 1x60}
      - {series: 'embarcadero_disk_full{instance="good"}', values: 1 1 0x60}
    alert_rule_test:
      - alertname: DiskFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "The disk is full, and publishers wait"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_disk_stalled{instance="bad"}', values: 0 1x60}
      - {series: 'embarcadero_disk_stalled{instance="good"}', values: 0x39 1 0x20}
    alert_rule_test:
      - alertname: DiskStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "The disk does not respond"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_disk_free_bytes{instance="bad"}', values: 9x60}
      - {series: 'embarcadero_disk_size_bytes{instance="bad"}', values: 100x60}
      - {series: 'embarcadero_disk_free_bytes{instance="good"}', values: 11x60}
      - {series: 'embarcadero_disk_size_bytes{instance="good"}', values: 100x60}
    alert_rule_test:
      - alertname: DiskFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "Under a tenth of the disk is free"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_reader_lag_entries{instance="bad"}', values: 5x60}
      - {series: 'embarcadero_reader_seq{instance="bad"}', values: 7x60}
      - {series: 'embarcadero_reader_lag_entries{instance="good"}', values: 5x60}
      - {series: 'embarcadero_reader_seq{instance="good"}', values: 7+1x60}
      - {series: 'embarcadero_reader_lag_entries{instance="idle"}', values: 0x60}
      - {series: 'embarcadero_reader_seq{instance="idle"}', values: 7x60}
    alert_rule_test:
      - alertname: ReaderStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "A reliable reader stands still, and publishers will wait for it"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_reader_lag_entries{instance="bad"}', values: 60x60}
      - {series: 'embarcadero_lane_fill_ratio{instance="bad", lane="3"}', values: 1x60}
      - {series: 'embarcadero_reader_lag_entries{instance="good"}', values: 60x60}
      - {series: 'embarcadero_lane_fill_ratio{instance="good", lane="3"}', values: 0.2x60}
      - {series: 'embarcadero_reader_lag_entries{instance="idle"}', values: 0x60}
      - {series: 'embarcadero_lane_fill_ratio{instance="idle", lane="3"}', values: 1x60}
    alert_rule_test:
      - alertname: ReaderLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A reliable reader is behind, and may hold publishers back"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_cursor_lag_records{instance="bad"}', values: 200000x60}
      - {series: 'embarcadero_cursor_lag_records{instance="good"}', values: 200000x20 0x40}
    alert_rule_test:
      - alertname: CursorLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A cursor is over 100,000 records behind"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_group_lag_records{instance="bad"}', values: 200000x60}
      - {series: 'embarcadero_group_lag_records{instance="good"}', values: 200000x20 0x40}
      - {series: 'embarcadero_group_oldest_lease_seconds{instance="bad"}', values: 0+30x60}
      - {series: 'embarcadero_group_oldest_lease_seconds{instance="good"}', values: 20x60}
    alert_rule_test:
      - alertname: GroupLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A group has over 100,000 records that are not acknowledged"}
      - alertname: GroupLeaseOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A worker has held one record for over 15 minutes"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_lanes_quarantined{instance="bad"}', values: 1x60}
      - {series: 'embarcadero_lanes_quarantined{instance="good"}', values: 1 0x60}
    alert_rule_test:
      - alertname: LaneQuarantined
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A lane holds garbage"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_region_deleted{instance="bad"}', values: 0 1x60}
      - {series: 'embarcadero_region_deleted{instance="good"}', values: 0x60}
    alert_rule_test:
      - alertname: RegionDeleted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "The region has been deleted, and no client can attach"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_journal_voids_total{instance="bad"}', values: 0x30 1x30}
      - {series: 'embarcadero_journal_voids_total{instance="good"}', values: 0 1x60}
    alert_rule_test:
      - alertname: PayloadsDamaged
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "Records were damaged before they reached the disk"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_member_up{instance="bad", member="c"}', values: 1 0x60}
      - {series: 'embarcadero_member_up{instance="good", member="c"}', values: 1 0 1x60}
    alert_rule_test:
      - alertname: MemberDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, member: c, severity: warning}
            exp_annotations: {summary: "A member of the cluster or committee is down"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_journals{instance="bad"}', values: 3 1x60}
      - {series: 'embarcadero_journals_needed{instance="bad"}', values: 2x60}
      - {series: 'embarcadero_journals{instance="good"}', values: 3 2x60}
      - {series: 'embarcadero_journals_needed{instance="good"}', values: 2x60}
    alert_rule_test:
      - alertname: TooFewJournals
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "Too few journals take entries, and durable writes wait"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_member_lag_entries{instance="bad", member="c"}', values: 200000x60}
      - {series: 'embarcadero_member_up{instance="bad", member="c"}', values: 1x60}
      - {series: 'embarcadero_member_lag_entries{instance="down", member="c"}', values: 200000x60}
      - {series: 'embarcadero_member_up{instance="down", member="c"}', values: 0x60}
      - {series: 'embarcadero_member_lag_entries{instance="good", member="c"}', values: 900x60}
      - {series: 'embarcadero_member_up{instance="good", member="c"}', values: 1x60}
    alert_rule_test:
      - alertname: MemberLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, member: c, severity: warning}
            exp_annotations: {summary: "A member's journal is over 100,000 entries behind"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_term{instance="bad"}', values: 3+3x60}
      - {series: 'embarcadero_term{instance="good"}', values: 3x30 7x30}
    alert_rule_test:
      - alertname: FrequentTakeovers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "The active member keeps changing"}

  - interval: 30s
    input_series:
      - {series: 'embarcadero_cut_off{instance="bad"}', values: 0 1x60}
      - {series: 'embarcadero_cut_off{instance="good"}', values: 1 0x60}
    alert_rule_test:
      - alertname: FollowerCutOff
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "A follower reaches no broker of its log"}

  # The test's clock begins at 0, and a week has 604,800 seconds.
  - interval: 30s
    input_series:
      - {series: 'embarcadero_certificate_expiry_timestamp_seconds{instance="bad"}', values: 605000x60}
      - {series: 'embarcadero_certificate_expiry_timestamp_seconds{instance="good"}', values: 607000x60}
      - {series: 'embarcadero_certificate_expiry_timestamp_seconds{instance="renewed"}', values: 5000x30 7776000x30}
    alert_rule_test:
      - alertname: CertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "The TLS certificate expires within a week, or has expired"}
