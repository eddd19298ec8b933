# The gateway, a worker, PostgreSQL, Redis and a HAPI FHIR server to try write-back on.
# Only this machine can connect. Add compose.tls.yaml to open the gateway to the network.
name: isopter

x-isopter: &isopter
  image: isopter
  build:
    context: ..
    dockerfile: docker/Dockerfile
  env_file: ${ISOPTER_ENV_FILE:-trial.env}
  environment: &environment
    ISOPTER_DATABASE_URL: postgresql://isopter@/isopter?host=/var/run/postgresql
    ISOPTER_BROKER_URL: redis://redis:6379/0
  volumes:
    - data:/data
    - postgres-socket:/var/run/postgresql
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 90s

services:
  gateway:
    <<: *isopter
    command: [serve, --no-worker]
    environment:
      <<: *environment
      # It must listen on the container's own address. The ports below are published on loopback alone.
      ISOPTER_ALLOW_INSECURE: "true"
    ports:
      - 127.0.0.1:2575:2575
      - 127.0.0.1:8080:8080
    healthcheck:
      # The HTTP port opens last. A plain connection works with TLS or without.
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080), 3)"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *isopter
    command: [worker]

  worker-gpu:
    <<: *isopter
    command: [worker]
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  # It has no network, and so needs no password: only containers that mount its socket can reach it.
  postgres:
    image: postgres:15-bookworm
    network_mode: none
    environment:
      POSTGRES_USER: isopter
      POSTGRES_HOST_AUTH_METHOD: trust
      POSTGRES_INITDB_ARGS: --data-checksums
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    shm_size: 256m
    healthcheck:
      # By TCP, on which the server that sets up a new volume does not listen.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, isopter]
      interval: 3s
      retries: 40
    restart: unless-stopped

  # It only wakes workers, so it keeps nothing on disk.
  redis:
    image: redis:7-bookworm
    command: [redis-server, --save, ""]
    restart: unless-stopped

  # For trials: it has no sign-in, and forgets everything when it stops.
  hapi:
    image: hapiproject/hapi:v8.8.0-1
    ports:
      - 127.0.0.1:8090:8080
    restart: unless-stopped

volumes:
  data:
  postgres:
  postgres-socket:
