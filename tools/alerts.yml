# Prometheus alert rules. Each has an entry of the same name in docs/runbook.md.
groups:
  - name: embarcadero
    rules:
      - alert: EmbarcaderoDown
        expr: up{job="embarcadero"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The server does not answer"}

      - alert: Order5HighInvalidationRate
        expr: rate(sequencer_order5_clients_invalidated_total[5m]) > 10
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over ten Order 5 sessions a second are invalidated"}

      - alert: Order5RetryFailureRate
        expr: >-
          rate(sequencer_order5_retries_succeeded_total[5m]) /
          rate(sequencer_order5_retry_requests_total[5m]) < 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Fewer than nine in ten retry requests bring their batch"}

      - alert: CommitStalled
        expr: min_over_time(embarcadero_backlog_headers[1m]) > 0 and changes(embarcadero_committed_seq[1m]) == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Batches wait in their lanes, and committed_seq stands still"}

      - alert: DurableStalled
        expr: min_over_time(embarcadero_unsynced_entries[1m]) > 0 and changes(embarcadero_durable_seq[1m]) == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Entries wait for the disk, and durable_seq stands still"}

      - alert: DiskFull
        expr: max_over_time(embarcadero_disk_full[1m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The disk is full, and publishers wait"}

      - alert: DiskStalled
        expr: embarcadero_disk_stalled > 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "The disk does not respond"}

      - alert: DiskFilling
        expr: embarcadero_disk_free_bytes / embarcadero_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Under a tenth of the disk is free"}

      - alert: ReaderStalled
        expr: min_over_time(embarcadero_reader_lag_entries[1m]) > 0 and changes(embarcadero_reader_seq[1m]) == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "A reliable reader stands still, and publishers will wait for it"}

      - alert: ReaderLagging
        expr: >-
          embarcadero_reader_lag_entries > 4096
          or embarcadero_reader_lag_entries > 0 and on (instance) embarcadero_lane_fill_ratio > 0.7
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A reliable reader is behind, and may hold publishers back"}

      - alert: CursorLagging
        expr: embarcadero_cursor_lag_records > 100000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A cursor is over 100,000 records behind"}

      - alert: GroupLagging
        expr: embarcadero_group_lag_records > 100000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A group has over 100,000 records that are not acknowledged"}

      - alert: GroupLeaseOld
        expr: embarcadero_group_oldest_lease_seconds > 900
        labels: {severity: warning}
        annotations: {summary: "A worker has held one record for over 15 minutes"}

      - alert: LaneQuarantined
        expr: embarcadero_lanes_quarantined > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A lane holds garbage"}

      - alert: RegionDeleted
        expr: embarcadero_region_deleted > 0
        labels: {severity: critical}
        annotations: {summary: "The region has been deleted, and no client can attach"}

      - alert: PayloadsDamaged
        expr: increase(embarcadero_journal_voids_total[15m]) > 0
        labels: {severity: critical}
        annotations: {summary: "Records were damaged before they reached the disk"}

      - alert: MemberDown
        expr: embarcadero_member_up == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A member of the cluster or committee is down"}

      - alert: TooFewJournals
        expr: embarcadero_journals < embarcadero_journals_needed and embarcadero_journals_needed > 1
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Too few journals take entries, and durable writes wait"}

      - alert: MemberLagging
        expr: embarcadero_member_lag_entries > 100000 and embarcadero_member_up == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A member's journal is over 100,000 entries behind"}

      - alert: FrequentTakeovers
        expr: changes(embarcadero_term[15m]) > 5
        labels: {severity: warning}
        annotations: {summary: "The active member keeps changing"}

      - alert: FollowerCutOff
        expr: embarcadero_cut_off > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A follower reaches no broker of its log"}

      - alert: CertificateExpiring
        expr: embarcadero_certificate_expiry_timestamp_seconds - time() < 7 * 24 * 3600
        labels: {severity: warning}
        annotations: {summary: "The TLS certificate expires within a week, or has expired"}
