# A KubeRay cluster that lives for one night. The image needs swiftguard[cluster] and ms-swift.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: swiftguard-nightly-
spec:
  entrypoint: swiftguard nightly --address auto /shared/plans/plan.yaml
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/training:latest
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes:
            - {name: shared, persistentVolumeClaim: {claimName: shared}}
    workerGroupSpecs:
      - groupName: a100
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: registry.example.com/training:latest
                resources:
                  limits: {nvidia.com/gpu: 2, cpu: 16, memory: 128Gi}
                volumeMounts: [{name: shared, mountPath: /shared}]
            volumes:
              - {name: shared, persistentVolumeClaim: {claimName: shared}}
