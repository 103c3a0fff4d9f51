# One run, on eight GPUs that are released afterwards. It needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distmc-train
spec:
  entrypoint: distmc train s3://my-bucket/ratings.parquet --out s3://my-bucket/runs/first --workers 8
  backoffLimit: 2  # if the head is lost, a new cluster repeats the command, which resumes
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "60"
      OMP_NUM_THREADS: "8"  # for the driver, to which Ray gives one thread; workers set their own
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # the operator creates the token and stores it in a Secret
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head's cores are for the driver, which reads the ratings and evaluates
      template:
        spec:
          serviceAccountName: distmc  # bind it to a role with access to the bucket
          containers:
            - name: head
              image: registry.example.com/distmc:0.1.0  # from cluster/Dockerfile
              resources:
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: distmc  # bind it to a role with access to the bucket
            containers:
              - name: worker
                image: registry.example.com/distmc:0.1.0  # from cluster/Dockerfile
                resources:
                  limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
