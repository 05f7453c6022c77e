site_name: tarry
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - Concepts:
      - how-a-job-travels.md
      - when-not-to-queue.md
      - guarantees.md
  - Jobs:
      - jobs.md
      - arguments.md
      - failures.md
      - workers.md
      - transactions.md
      - limits.md
      - flows.md
      - context.md
      - dependencies.md
      - commands.md
      - files.md
      - encryption.md
      - testing.md
  - Cron, guards and cache:
      - cron.md
      - locks.md
      - breakers.md
      - cache.md
  - Stores:
      - stores.md
      - sqlite.md
      - postgresql.md
      - mysql.md
      - redis.md
      - brokers.md
  - Frameworks:
      - django.md
      - fastapi.md
      - flask.md
      - sqlalchemy.md
  - Operating:
      - deployment.md
      - upgrading.md
      - dashboard.md
      - alerts.md
      - monitoring.md
      - tracing.md
      - runbook-cron.md
      - runbook-cache.md
  - Moving over:
      - from-celery.md
      - from-laravel.md
  - Reference:
      - api.md
      - cli.md
      - http-api.md
      - routes.md
      - performance.md
  - Working on tarry:
      - architecture.md
      - development.md
      - chaos.md
