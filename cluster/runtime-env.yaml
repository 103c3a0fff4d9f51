# ray job submit --runtime-env cluster/runtime-env.yaml --working-dir . -- python -m distmc …
#
# For nodes that have distmc's libraries, as the Dockerfile's image does. If they have Ray alone, add:
#
#   pip: ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt"]
#
# Ray stores this file and shows it in the dashboard, so no secret belongs here.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "60"  # `ray job stop` waits this long for the checkpoint, instead of 3 s
  DISTMC_CACHE_GIB: "8"
excludes: [/docs, /runs, /tests]
