# Example Prometheus rules, for a scrape job named "isopter".
# Every gateway reports the same queues, so their values are combined with max.
groups:
  - name: isopter
    rules:
      - alert: IsopterDown
        expr: up{job="isopter"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} or its database does not answer. Senders are queueing."
      - alert: IsopterNoWorker
        expr: max(isopter_workers) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No worker is running. Exams are stored, but not assessed.
      - alert: IsopterAssessmentLate
        expr: max(isopter_oldest_seconds{work="eye"}) > 900
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: An eye has waited over 15 minutes. Unless an import is running, add workers.
      - alert: IsopterDeliveryLate
        expr: max(isopter_oldest_seconds{work="delivery"}) > 900
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: A result has waited over 15 minutes for delivery. Run isopter doctor.
      - alert: IsopterParkedWork
        expr: max by (work) (isopter_parked) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "Work needs a person. Run isopter parked list {{ $labels.work }}."
      - alert: IsopterSenderQuiet
        expr: max(isopter_quiet_senders) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: A regular sender has been silent for longer than usual. The console names it.
      - alert: IsopterMixedBundles
        expr: max(isopter_bundles_in_use) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Workers disagree on the model bundle. Run isopter status.
      - alert: IsopterIntervalsTooNarrow
        expr: max by (target, horizon) (isopter_model_coverage_ratio < 0.85 and isopter_model_scored_eyes >= 30)
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "Under 85% of later tests fall inside the 90% intervals for {{ $labels.target }}."
      - alert: IsopterModelBehindBaseline
        expr: max by (target, horizon) (isopter_model_error_db > 1.05 * isopter_model_baseline_error_db and isopter_model_scored_eyes >= 30)
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "At this site, the plain baseline predicts {{ $labels.target }} better than the model."
      - alert: IsopterAccessRefused
        expr: sum(increase(isopter_access_refusals_total[10m])) > 100
        labels: {severity: ticket}
        annotations:
          summary: Many requests are being refused. Run isopter audit --action sign-in-failed.
      - alert: IsopterCertificateExpiring
        expr: isopter_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within two weeks."
