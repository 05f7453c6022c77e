# NOT RUN: this file and its Dockerfile have never been through a container engine.
#
# Four web servers and four workers on PostgreSQL. No replica is special.
#   docker compose up --build      the pages are on ports 8001 to 8004
#   docker compose logs seed       the sign-in links
name: hospital

x-app: &app
  build: { context: ../.., dockerfile: examples/hospital/Dockerfile }
  init: true
  environment:
    TARRY_URL: postgresql://hospital:sample-password@postgres/hospital
  volumes: ["standins:/standins"]

x-replica: &replica
  <<: *app
  # With real servers, drop this and the stand-ins, and put their addresses in `environment`.
  entrypoint: [sh, -c, '. /standins/settings.sh && exec "$$@"', sh]
  deploy: { replicas: 4 }
  restart: on-failure
  depends_on:
    seed: { condition: service_completed_successfully }
    standins: { condition: service_healthy }

services:
  web:
    <<: *replica
    command: uvicorn hospital.web:api --host 0.0.0.0 --port 8000
    ports: ["127.0.0.1:8001-8004:8000"]

  worker:
    <<: *replica
    command: tarry worker hospital.tasks:app --processes 1
    stop_grace_period: 45s  # 25 s for jobs to finish, and 20 s to store their outcomes

  seed:
    <<: *app
    command: python -m hospital.seed
    depends_on:
      postgres: { condition: service_healthy }

  standins:
    <<: *app
    command: python -m hospital.local.standins /standins standins
    healthcheck: { test: test -s /standins/settings.sh, interval: 2s, retries: 30 }

  postgres:
    image: postgres:17
    command: postgres -c max_connections=400
    environment: { POSTGRES_USER: hospital, POSTGRES_PASSWORD: sample-password }
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: { test: pg_isready -h 127.0.0.1 -U hospital, interval: 2s, retries: 30 }

volumes:
  postgres:
  standins:
