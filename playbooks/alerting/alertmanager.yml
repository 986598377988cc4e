# Sends alerts that carry the label `killswitch` to `killswitch serve`. Merge the child route and its
# receiver into your own configuration, ahead of your other routes. killswitch.yaml is the other half.
route:
  receiver: people
  routes:
    - receiver: killswitch
      matchers: ['killswitch!=""']
      continue: true
      # One group for each alert, sent at once: the defaults would hold a halt back by 30s to 5m.
      group_by: ["..."]
      group_wait: 0s
      # This also bounds each delivery and its retries. Alertmanager allows at least 10s.
      group_interval: 10s
      repeat_interval: 1h
    # Once a child route has matched, the root's receiver is skipped, so people need a route too.
    - receiver: people

receivers:
  - name: people # Your own pager or chat goes here.
  - name: killswitch
    webhook_configs:
      - url: http://127.0.0.1:8710/alerts/prom
        send_resolved: false
        max_alerts: 0
        http_config:
          authorization:
            # Holds the value of PROM_HOOK. A relative path starts beside this file.
            credentials_file: killswitch.secret
