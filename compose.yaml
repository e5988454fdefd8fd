# A cluster on one machine. docs/deploying.md says what to change for production.
#
#   export POSTGRES_PASSWORD=$(openssl rand -hex 16) PERDURE_API_KEY=$(openssl rand -hex 16)
#   docker compose up --build
name: perdure

x-perdure: &perdure
  build:
    context: .
    args:
      PROJECT: ${PROJECT:-examples}
  environment: &environment
    PERDURE_DB: postgresql://perdure@postgres/perdure
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD}
    PERDURE_TEMPORAL: temporal:7233
  depends_on:
    postgres:
      condition: service_healthy
    temporal:
      condition: service_healthy
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # longer than --drain-timeout

services:
  api:
    <<: *perdure
    command: [serve, --no-worker, --host, 0.0.0.0]
    environment:
      <<: *environment
      PERDURE_API_KEY: ${PERDURE_API_KEY:?Set PERDURE_API_KEY}
    ports: ["127.0.0.1:2024-2025:2024"]
    deploy:
      replicas: 2
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:2024/ok?check_db=1')
      interval: 10s

  worker:
    <<: *perdure
    command: [worker]
    deploy:
      replicas: 3

  postgres:
    image: pgvector/pgvector:pg18
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, perdure]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # Temporal's dev server. It forgets everything when it stops, and no run is lost by that.
  temporal:
    image: temporalio/temporal
    command: [server, start-dev, --ip, 0.0.0.0]
    ports: ["127.0.0.1:8233:8233"] # its web page
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace, default]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
