# One search on a KubeRay cluster of its own. A retry resumes it.
# Set the image (see Dockerfile), and claim the images as `raynas-data`.
# The head's service account needs access to the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raynas-search
spec:
  entrypoint: >-
    bash -c 'RUN=s3://my-bucket/runs/a;
    if raynas status $RUN; then raynas resume $RUN --address auto;
    else raynas search --data /data --out $RUN --address auto --set cluster.device=cuda
    --set cluster.min_trainers=1 --set cluster.trainers=4 --set cluster.evaluators=16; fi'
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP # the dashboard is reachable from inside the cluster only
      rayStartParams: {num-cpus: "0"} # the head runs the driver and the discriminator
      template:
        spec:
          containers:
            - name: head
              image: raynas
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts:
                - {name: data, mountPath: /data, readOnly: true}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: raynas-data}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: worker
                image: raynas
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
      - groupName: gpu-spot
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-spot: "true" # on EKS: eks.amazonaws.com/capacityType: SPOT
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists}
              - {key: cloud.google.com/gke-spot, operator: Exists}
            containers:
              - name: worker
                image: raynas
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
