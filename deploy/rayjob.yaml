# Trains on two nodes of 8 GPUs with KubeRay 1.6 or later: kubectl apply -f deploy/rayjob.yaml
# This example has not run on a real cluster.
#
# It needs an image built from the Dockerfile, and a ReadWriteMany claim named rlhf-shared.
# A retry, or the same job applied again, resumes from the last checkpoint in run.dir.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlhf-gsm8k
spec:
  # cluster.gpus is the workers' total. Without it the run would take whichever had joined.
  entrypoint: >-
    python -m rlhf.train
    recipe=grpo_gsm8k
    run.dir=/shared/runs/gsm8k
    cluster.gpus=16
    cluster.timeout_s=1800
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # As `ray --version` in the image.
    authOptions:
      mode: token
    # The autoscaler's limits tell the run that missing workers are worth waiting for.
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head holds the driver, and no worker.
      template:
        spec:
          containers:
            - name: head
              image: &image registry.example.com/rlhf:latest
              env: &env
                - {name: HF_HOME, value: /shared/huggingface}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: rlhf-shared}
            - name: shm # NCCL and Ray's object store need more than a container's 64 MiB.
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                env: *env
                resources:
                  limits:
                    cpu: "64"
                    memory: 512Gi
                    nvidia.com/gpu: 8
                    # Without RDMA, NCCL falls back to TCP between nodes. Uncomment the next three
                    # lines, with the resource name that your cluster's device plugin gives.
                    # rdma/rdma_shared_device_a: 1
                # securityContext:
                #   capabilities: {add: [IPC_LOCK]}
                volumeMounts: *mounts
            volumes: *volumes
