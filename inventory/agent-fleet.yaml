# yaml-language-server: $schema=killswitch.schema.json
# Agents in containers, in a cluster and on a Mac, with their tokens in PostgreSQL.
version: 1
name: agents-staging
# Levels 3 and 4 are refused until this holds what `killswitch pin` prints:
# pin_hash: "scrypt$..."
live_drills: true

ssh: {user: ops, sudo: true, identity_file: keys/killswitch}

servers:
  worker[1:3]: {groups: [workers]}
  admin: {address: admin.example.com}
  studio: {local: studio} # No SSH when killswitch runs on that machine.

x-worker-agent: &worker-agent
  servers: [workers]
  role: agent
  grace: 10s

daemons:
  foresight:
    <<: *worker-agent
    docker: foresight
  crawler:
    <<: *worker-agent
    docker: {project: research, service: crawler}
  triage:
    <<: *worker-agent
    servers: [worker1]
    pm2: {app: triage, user: agents}
  planners:
    servers: [admin]
    role: agent
    kubernetes:
      context: staging
      namespace: agents
      resources: [deployment/planner, cronjob/nightly-review]
  scribe:
    servers: [studio]
    role: agent
    launchd: com.example.scribe
  tool-proxy:
    servers: [admin]
    role: service
    systemd: tool-proxy
  log-shipper:
    servers: [workers, admin]
    role: protected
    systemd: vector.service

registries:
  agents:
    level: 3 # Revoked at the agent freeze, not only at the full stop.
    postgres: "${REGISTRY_DSN}"
    table: api_keys
    column: key_hash
    where: "kind = 'agent'"

env_files:
  - {servers: [workers], path: /srv/agents/*/.env}

notify:
  on-call: {slack: "${SLACK_WEBHOOK}"}
