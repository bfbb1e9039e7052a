# The deployments of `headrace serve`, on a work pool. See docs/operations.md.
# Workers need Headrace installed; nothing is pulled.
name: headrace
pull: []

definitions:
  shared: &shared
    work_pool:
      name: headrace
      job_variables:
        env:
          # A preset, or a YAML file that the workers can read, such as gs://bucket/model.yaml.
          HEADRACE_CONFIG: "{{ $HEADRACE_CONFIG }}"
          PREFECT_CLIENT_MAX_RETRIES: "8" # a run outlasts a restart of the server
    parameters:
      config: {}
      overrides: []

deployments:
  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.train

  - <<: *shared
    name: scheduled
    entrypoint: flows.definitions.retrain
    concurrency_limit: 1
    schedules:
      - cron: 0 3 * * *
        timezone: UTC

  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.check_data

  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.curate

  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.evaluate

  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.export

  - <<: *shared
    name: ad-hoc
    entrypoint: flows.definitions.tune

  - <<: *shared
    name: scheduled
    entrypoint: flows.definitions.sweep
    concurrency_limit: 1
    schedules:
      - cron: "*/15 * * * *"
        timezone: UTC
