# Alerts on the switch itself, from the /metrics of `killswitch serve`, scraped as job "killswitch".
# None has the label `killswitch`, so none of them halts.
groups:
  - name: killswitch
    rules:
      - alert: KillswitchDown
        expr: absent(up{job="killswitch"} == 1)
        for: 1m
        annotations: {summary: "killswitch serve is down, so no alert can halt"}
      - alert: KillswitchNotArmed
        expr: killswitch_servers_armed < killswitch_servers
        for: 5m
        annotations: {summary: "A halt would miss some servers; run killswitch status"}
      - alert: KillswitchHaltIncomplete
        expr: killswitch_last_halt_failed_steps > 0 and killswitch_active_level > 0
        annotations: {summary: "The last halt could not stop everything; run killswitch status"}
      - alert: KillswitchAlertsRejected
        expr: increase(killswitch_alert_requests_total{source!="", code=~"4.."}[15m]) > 0
        annotations: {summary: "Alerts from {{ $labels.source }} are being refused; check its secret"}
      - alert: KillswitchDrillOverdue
        expr: killswitch_last_drill_pass_age_seconds > 7 * 86400 or absent(killswitch_last_drill_pass_age_seconds)
        for: 1h
        annotations: {summary: "No drill has passed for a week; run killswitch drill"}
